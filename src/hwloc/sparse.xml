<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x00030003" complete_cpuset="0x00030003" allowed_cpuset="0x00030003" nodeset="0x00000101" complete_nodeset="0x00000101" allowed_nodeset="0x00000101" gp_index="1">
    <object type="Package" os_index="0" cpuset="0x00010001" complete_cpuset="0x00010001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="5">
      <object type="NUMANode" os_index="0" cpuset="0x00010001" complete_cpuset="0x00010001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="6">
      </object>
      <object type="Core" os_index="0" cpuset="0x00010001" complete_cpuset="0x00010001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="4">
        <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="2"/>
        <object type="PU" os_index="16" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="3"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x00020002" complete_cpuset="0x00020002" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="10">
      <object type="NUMANode" os_index="8" cpuset="0x00020002" complete_cpuset="0x00020002" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="11">
      </object>
      <object type="Core" os_index="1" cpuset="0x00020002" complete_cpuset="0x00020002" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="9">
        <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="7"/>
        <object type="PU" os_index="17" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="8"/>
      </object>
    </object>
  </object>
</topology>
