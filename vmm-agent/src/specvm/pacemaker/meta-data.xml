<?xml version="1.0"?>
<!-- SPDX-License-Identifier: GPL-2.0-or-later -->
<!DOCTYPE resource-agent SYSTEM "ra-api-1.dtd">
<resource-agent name="domain" version="1.0">
  <version>1.1</version>
  <longdesc lang="en">
Runs a libvirt domain that 'specvm protect' has set up on two nodes. The promoted
instance is its primary, and the other its standby. A move or a failover keeps the
guest's RAM and connections. It needs fencing, and a promotable clone with
clone-max=2 and notify=true.
  </longdesc>
  <shortdesc lang="en">A VM with a hot standby</shortdesc>
  <parameters>
    <parameter name="domain" unique="1" required="1">
      <longdesc lang="en">The domain's name or UUID at qemu:///system.</longdesc>
      <shortdesc lang="en">libvirt domain</shortdesc>
      <content type="string"/>
    </parameter>
  </parameters>
  <actions>
    <action name="start" timeout="60s"/>
    <action name="stop" timeout="180s"/>
    <action name="promote" timeout="120s"/>
    <action name="demote" timeout="180s"/>
    <action name="notify" timeout="90s"/>
    <action name="monitor" timeout="90s" interval="5s" role="Promoted"/>
    <action name="monitor" timeout="90s" interval="10s" role="Unpromoted"/>
    <action name="validate-all" timeout="20s"/>
    <action name="meta-data" timeout="20s"/>
  </actions>
</resource-agent>
