// SPDX-License-Identifier: GPL-2.0

//! The commands of mlx5, under the names of `mlx5_ifc.h`.

use crate::command::{opcodes, Status};

opcodes! {
    QueryHcaCap = 0x100 "QUERY_HCA_CAP",
    QueryAdapter = 0x101 "QUERY_ADAPTER",
    InitHca = 0x102 "INIT_HCA",
    TeardownHca = 0x103 "TEARDOWN_HCA",
    EnableHca = 0x104 "ENABLE_HCA",
    DisableHca = 0x105 "DISABLE_HCA",
    QueryPages = 0x107 "QUERY_PAGES",
    ManagePages = 0x108 "MANAGE_PAGES",
    SetHcaCap = 0x109 "SET_HCA_CAP",
    QueryIssi = 0x10a "QUERY_ISSI",
    SetIssi = 0x10b "SET_ISSI",
    CreateMkey = 0x200 "CREATE_MKEY",
    DestroyMkey = 0x202 "DESTROY_MKEY",
    CreateEq = 0x301 "CREATE_EQ",
    DestroyEq = 0x302 "DESTROY_EQ",
    CreateCq = 0x400 "CREATE_CQ",
    DestroyCq = 0x401 "DESTROY_CQ",
    QueryCq = 0x402 "QUERY_CQ",
    ModifyCq = 0x403 "MODIFY_CQ",
    CreateQp = 0x500 "CREATE_QP",
    DestroyQp = 0x501 "DESTROY_QP",
    Rst2InitQp = 0x502 "RST2INIT_QP",
    Init2RtrQp = 0x503 "INIT2RTR_QP",
    Rtr2RtsQp = 0x504 "RTR2RTS_QP",
    Rts2RtsQp = 0x505 "RTS2RTS_QP",
    Sqerr2RtsQp = 0x506 "SQERR2RTS_QP",
    ToErrQp = 0x507 "2ERR_QP",
    ToRstQp = 0x50a "2RST_QP",
    QueryQp = 0x50b "QUERY_QP",
    MadIfc = 0x50d "MAD_IFC",
    Init2InitQp = 0x50e "INIT2INIT_QP",
    CreateXrcSrq = 0x705 "CREATE_XRC_SRQ",
    DestroyXrcSrq = 0x706 "DESTROY_XRC_SRQ",
    QueryHcaVportContext = 0x762 "QUERY_HCA_VPORT_CONTEXT",
    ModifyHcaVportContext = 0x763 "MODIFY_HCA_VPORT_CONTEXT",
    QueryHcaVportGid = 0x764 "QUERY_HCA_VPORT_GID",
    QueryHcaVportPkey = 0x765 "QUERY_HCA_VPORT_PKEY",
    QueryVnicEnv = 0x76f "QUERY_VNIC_ENV",
    QueryVportCounter = 0x770 "QUERY_VPORT_COUNTER",
    AllocPd = 0x800 "ALLOC_PD",
    DeallocPd = 0x801 "DEALLOC_PD",
    AllocUar = 0x802 "ALLOC_UAR",
    DeallocUar = 0x803 "DEALLOC_UAR",
    AccessReg = 0x805 "ACCESS_REG",
    Nop = 0x80d "NOP",
    AllocXrcd = 0x80e "ALLOC_XRCD",
    DeallocXrcd = 0x80f "DEALLOC_XRCD",
    CreateRmp = 0x90c "CREATE_RMP",
    ModifyRmp = 0x90d "MODIFY_RMP",
    DestroyRmp = 0x90e "DESTROY_RMP",
    QueryRmp = 0x90f "QUERY_RMP",
    // The rest are for an Ethernet port.
    QueryVportState = 0x750 "QUERY_VPORT_STATE",
    ModifyVportState = 0x751 "MODIFY_VPORT_STATE",
    QueryNicVportContext = 0x754 "QUERY_NIC_VPORT_CONTEXT",
    ModifyNicVportContext = 0x755 "MODIFY_NIC_VPORT_CONTEXT",
    SetRoceAddress = 0x761 "SET_ROCE_ADDRESS",
    AllocQCounter = 0x771 "ALLOC_Q_COUNTER",
    DeallocQCounter = 0x772 "DEALLOC_Q_COUNTER",
    QueryQCounter = 0x773 "QUERY_Q_COUNTER",
    AllocTransportDomain = 0x816 "ALLOC_TRANSPORT_DOMAIN",
    DeallocTransportDomain = 0x817 "DEALLOC_TRANSPORT_DOMAIN",
    CreateTir = 0x900 "CREATE_TIR",
    ModifyTir = 0x901 "MODIFY_TIR",
    DestroyTir = 0x902 "DESTROY_TIR",
    CreateSq = 0x904 "CREATE_SQ",
    ModifySq = 0x905 "MODIFY_SQ",
    DestroySq = 0x906 "DESTROY_SQ",
    CreateRq = 0x908 "CREATE_RQ",
    ModifyRq = 0x909 "MODIFY_RQ",
    DestroyRq = 0x90a "DESTROY_RQ",
    CreateTis = 0x912 "CREATE_TIS",
    ModifyTis = 0x913 "MODIFY_TIS",
    DestroyTis = 0x914 "DESTROY_TIS",
    CreateRqt = 0x916 "CREATE_RQT",
    ModifyRqt = 0x917 "MODIFY_RQT",
    DestroyRqt = 0x918 "DESTROY_RQT",
    SetFlowTableRoot = 0x92f "SET_FLOW_TABLE_ROOT",
    CreateFlowTable = 0x930 "CREATE_FLOW_TABLE",
    DestroyFlowTable = 0x931 "DESTROY_FLOW_TABLE",
    CreateFlowGroup = 0x933 "CREATE_FLOW_GROUP",
    DestroyFlowGroup = 0x934 "DESTROY_FLOW_GROUP",
    SetFlowTableEntry = 0x936 "SET_FLOW_TABLE_ENTRY",
    DeleteFlowTableEntry = 0x938 "DELETE_FLOW_TABLE_ENTRY",
    ModifyFlowTable = 0x93c "MODIFY_FLOW_TABLE",
}

impl Opcode {
    /// Whether it creates one of the Ethernet driver's objects that are only a number here.
    pub fn creates_ethernet_object(self) -> bool {
        use Opcode::*;

        matches!(
            self,
            AllocTransportDomain
                | CreateTir
                | CreateTis
                | CreateRq
                | CreateRqt
                | CreateFlowTable
                | CreateFlowGroup
        )
    }

    /// The status with which a fault refuses this command.
    pub fn refusal(self) -> Status {
        match self {
            Self::CreateMkey
            | Self::CreateEq
            | Self::CreateCq
            | Self::CreateQp
            | Self::CreateRmp
            | Self::CreateXrcSrq
            | Self::CreateSq
            | Self::AllocQCounter
            | Self::AllocPd
            | Self::AllocXrcd
            | Self::AllocUar => Status::ExceedsLimit,
            _ if self.creates_ethernet_object() => Status::ExceedsLimit,
            _ => Status::BadResourceState,
        }
    }
}
