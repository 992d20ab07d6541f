<!--
  SPDX-License-Identifier: GPL-2.0-or-later

  A speculative server with a serial console. Put a bootable image at the disk's path, then:

      virsh define server.xml
      virsh start server

  Two things differ from any other domain: <emulator> and <qemu:commandline>.
  Without KVM, write type='qemu'. docs/libvirt.md has the rest.
-->
<domain type='kvm' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>server</name>
  <!-- Changes at each rollback, so that the guest reseeds its random numbers. -->
  <genid/>
  <memory unit='GiB'>1</memory>
  <vcpu>1</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <!-- /usr/local/bin/specvm-qemu after 'make install'. -->
    <emulator>/usr/bin/specvm-qemu</emulator>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2' discard='unmap'/>
      <source file='/var/lib/libvirt/images/server.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <!-- Needs no network on the host. Types 'network' and 'bridge' work too. -->
    <interface type='user'>
      <model type='virtio'/>
    </interface>
    <console type='pty'/>
    <!-- For 'specvm try'. QEMU's name for it is "char" and this alias. -->
    <channel type='unix'>
      <target type='virtio' name='org.qemu.guest_agent.0'/>
      <alias name='ua-specvm-agent'/>
    </channel>
  </devices>
  <!--
    libvirt gives QEMU no access to a path that is named here, so the journal lies in the folder
    that QEMU's user owns. Each domain needs its own. Write a comma in a path twice.
  -->
  <qemu:commandline>
    <qemu:arg value='-object'/>
    <qemu:arg value='speculation,id=spec,journal=/var/lib/libvirt/qemu/server.specvm-journal,allow=charua-specvm-agent'/>
  </qemu:commandline>
</domain>
