<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>formats</name>
  <uuid>5e1f0c3e-5b7a-49e2-a1c4-8d90f3b2e657</uuid>
  <genid>f057444c-2661-4af0-b7cb-47dfa3c6e204</genid>
  <metadata>
    <specvm:undo xmlns:specvm="urn:specvm:domain:1">PGNoYW5nZXM+PGNoYW5nZSBwYXJlbnQ9Ii4iPjxhZnRlcj48Z2VuaWQ+ZjA1NzQ0NGMtMjY2MS00YWYwLWI3Y2ItNDdkZmEzYzZlMjA0PC9nZW5pZD48L2FmdGVyPjwvY2hhbmdlPjxjaGFuZ2UgcGFyZW50PSJkZXZpY2VzIj48YmVmb3JlPjxlbXVsYXRvcj4vdXNyL2Jpbi9xZW11LXN5c3RlbS14ODZfNjQ8L2VtdWxhdG9yPjwvYmVmb3JlPjxhZnRlcj48ZW11bGF0b3I+L3J1bi9zcGVjdm0tcWVtdS9zcGVjdm0tcWVtdTwvZW11bGF0b3I+PC9hZnRlcj48L2NoYW5nZT48Y2hhbmdlIHBhcmVudD0iZGV2aWNlcyI+PGJlZm9yZT48dmlkZW8+PG1vZGVsIHR5cGU9InF4bCIgcmFtPSI2NTUzNiIgdnJhbT0iNjU1MzYiIHZnYW1lbT0iMTYzODQiIGhlYWRzPSIxIiBwcmltYXJ5PSJ5ZXMiLz48YWRkcmVzcyB0eXBlPSJwY2kiIGRvbWFpbj0iMHgwMDAwIiBidXM9IjB4MDAiIHNsb3Q9IjB4MDEiIGZ1bmN0aW9uPSIweDAiLz48L3ZpZGVvPjwvYmVmb3JlPjxhZnRlcj48dmlkZW8+PG1vZGVsIHR5cGU9InZnYSIgdnJhbT0iMTYzODQiIGhlYWRzPSIxIiBwcmltYXJ5PSJ5ZXMiLz48YWRkcmVzcyB0eXBlPSJwY2kiIGRvbWFpbj0iMHgwMDAwIiBidXM9IjB4MDAiIHNsb3Q9IjB4MDEiIGZ1bmN0aW9uPSIweDAiLz48L3ZpZGVvPjwvYWZ0ZXI+PC9jaGFuZ2U+PGNoYW5nZSBwYXJlbnQ9ImRldmljZXMiPjxhZnRlcj48Y29udHJvbGxlciB0eXBlPSJ2aXJ0aW8tc2VyaWFsIiBpbmRleD0iMCI+PGFkZHJlc3MgdHlwZT0icGNpIiBkb21haW49IjB4MDAwMCIgYnVzPSIweDA1IiBzbG90PSIweDAwIiBmdW5jdGlvbj0iMHgwIi8+PC9jb250cm9sbGVyPjwvYWZ0ZXI+PC9jaGFuZ2U+PGNoYW5nZSBwYXJlbnQ9ImRldmljZXMiPjxhZnRlcj48Y2hhbm5lbCB0eXBlPSJ1bml4Ij48dGFyZ2V0IHR5cGU9InZpcnRpbyIgbmFtZT0ib3JnLnFlbXUuZ3Vlc3RfYWdlbnQuMCIvPjxhbGlhcyBuYW1lPSJ1YS1zcGVjdm0tYWdlbnQiLz48YWRkcmVzcyB0eXBlPSJ2aXJ0aW8tc2VyaWFsIiBjb250cm9sbGVyPSIwIiBidXM9IjAiIHBvcnQ9IjEiLz48L2NoYW5uZWw+PC9hZnRlcj48L2NoYW5nZT48L2NoYW5nZXM+</specvm:undo>
    <protection:pair xmlns:protection="urn:specvm:protection:1" domain="5e1f0c3e-5b7a-49e2-a1c4-8d90f3b2e657" peer="qemu+ssh://backup.example/system" address="backup.example:7400" arbiter="etcd://etcd1.example,etcd2.example" on-loss="wait" link-timeout="2.5">
  <protection:own-domain/>
  <protection:own-file path="/var/lib/libvirt/images/formats.qcow2"/>
</protection:pair>
  </metadata>
  <memory unit='KiB'>65536</memory>
  <currentMemory unit='KiB'>65536</currentMemory>
  <vcpu placement='static'>1</vcpu>
  <os>
    <type arch='x86_64' machine='pc-q35-7.2'>hvm</type>
    <boot dev='hd'/>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode='custom' match='exact' check='none'>
    <model fallback='forbid'>qemu64</model>
  </cpu>
  <clock offset='utc'/>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <emulator>/run/specvm-qemu/specvm-qemu</emulator>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2'/>
      <source file='/var/lib/libvirt/images/formats.qcow2'/>
      <target dev='vda' bus='virtio'/>
      <address type='pci' domain='0x0000' bus='0x03' slot='0x00' function='0x0'/>
    </disk>
    <controller type='usb' index='0' model='qemu-xhci'>
      <address type='pci' domain='0x0000' bus='0x02' slot='0x00' function='0x0'/>
    </controller>
    <controller type='sata' index='0'>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x1f' function='0x2'/>
    </controller>
    <controller type='pci' index='0' model='pcie-root'/>
    <controller type='pci' index='1' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='1' port='0x10'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x0' multifunction='on'/>
    </controller>
    <controller type='pci' index='2' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='2' port='0x11'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x1'/>
    </controller>
    <controller type='pci' index='3' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='3' port='0x12'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x2'/>
    </controller>
    <controller type='pci' index='4' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='4' port='0x13'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x3'/>
    </controller>
    <controller type='pci' index='5' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='5' port='0x14'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x4'/>
    </controller>
    <controller type='virtio-serial' index='0'>
      <address type='pci' domain='0x0000' bus='0x05' slot='0x00' function='0x0'/>
    </controller>
    <interface type='user'>
      <mac address='52:54:00:9c:8a:b5'/>
      <model type='virtio'/>
      <address type='pci' domain='0x0000' bus='0x01' slot='0x00' function='0x0'/>
    </interface>
    <serial type='pty'>
      <target type='isa-serial' port='0'>
        <model name='isa-serial'/>
      </target>
    </serial>
    <console type='pty'>
      <target type='serial' port='0'/>
    </console>
    <channel type='unix'>
      <target type='virtio' name='org.qemu.guest_agent.0'/>
      <alias name='ua-specvm-agent'/>
      <address type='virtio-serial' controller='0' bus='0' port='1'/>
    </channel>
    <input type='mouse' bus='ps2'/>
    <input type='keyboard' bus='ps2'/>
    <audio id='1' type='none'/>
    <video>
      <model type='vga' vram='16384' heads='1' primary='yes'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x01' function='0x0'/>
    </video>
    <memballoon model='virtio'>
      <address type='pci' domain='0x0000' bus='0x04' slot='0x00' function='0x0'/>
    </memballoon>
  </devices>
  <qemu:commandline>
    <qemu:arg value='-device'/>
    <qemu:arg value='specvm-pci,id=specvm-hints,bus=pcie.0,addr=0x1e'/>
    <qemu:arg value='-object'/>
    <qemu:arg value='speculation,id=spec,journal-size=16777216,held-limit=8388608,layer-limit=33554432,journal=/var/lib/libvirt/images/libvirt-5e1f0c3e-5b7a-49e2-a1c4-8d90f3b2e657.specvm/journal,xsync=on,allow=charua-specvm-agent,allow=charserial0,early-replica=443,early-explicit=80'/>
  </qemu:commandline>
</domain>
