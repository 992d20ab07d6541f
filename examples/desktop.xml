<!--
  SPDX-License-Identifier: GPL-2.0-or-later

  A desktop with xsync, SPICE, sound, a clipboard and the hint device. server.xml explains the
  basics. Put a bootable image at the disk's path, then:

      virsh define desktop.xml
      virsh start desktop
      virt-viewer desktop
-->
<domain type='kvm' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>desktop</name>
  <genid/>
  <memory unit='GiB'>2</memory>
  <vcpu>2</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <emulator>/usr/bin/specvm-qemu</emulator>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2' discard='unmap'/>
      <source file='/var/lib/libvirt/images/desktop.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <interface type='user'>
      <model type='virtio'/>
    </interface>
    <!-- virtio or vga: QXL and 3D draw past the gate. Leave out USB redirection too. -->
    <video>
      <model type='virtio'/>
    </video>
    <graphics type='spice' autoport='yes'/>
    <sound model='ich9'/>
    <controller type='usb' model='qemu-xhci'/>
    <input type='tablet' bus='usb'/>
    <channel type='spicevmc'>
      <target type='virtio' name='com.redhat.spice.0'/>
    </channel>
    <channel type='unix'>
      <target type='virtio' name='org.qemu.guest_agent.0'/>
      <alias name='ua-specvm-agent'/>
    </channel>
  </devices>
  <qemu:commandline>
    <qemu:arg value='-object'/>
    <qemu:arg value='speculation,id=spec,xsync=on,journal=/var/lib/libvirt/qemu/desktop.specvm-journal,allow=charua-specvm-agent'/>
    <!-- For the guest tools. libvirt fills slots from below and cannot see this one: take a high one. -->
    <qemu:arg value='-device'/>
    <qemu:arg value='specvm-pci,bus=pcie.0,addr=0x1e'/>
  </qemu:commandline>
</domain>
