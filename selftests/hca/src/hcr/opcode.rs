// SPDX-License-Identifier: GPL-2.0

//! The commands of Arbel and ConnectX-3, under the names of `include/linux/mlx4/cmd.h`.

use crate::command::{opcodes, Status};

opcodes! {
    QueryDevCap = 0x003 "QUERY_DEV_CAP",
    QueryFw = 0x004 "QUERY_FW",
    QueryAdapter = 0x006 "QUERY_ADAPTER",
    InitHca = 0x007 "INIT_HCA",
    CloseHca = 0x008 "CLOSE_HCA",
    InitPort = 0x009 "INIT_PORT",
    ClosePort = 0x00a "CLOSE_PORT",
    QueryHca = 0x00b "QUERY_HCA",
    SetPort = 0x00c "SET_PORT",
    Sw2HwMpt = 0x00d "SW2HW_MPT",
    Hw2SwMpt = 0x00f "HW2SW_MPT",
    MapEq = 0x012 "MAP_EQ",
    Sw2HwEq = 0x013 "SW2HW_EQ",
    Hw2SwEq = 0x014 "HW2SW_EQ",
    Sw2HwCq = 0x016 "SW2HW_CQ",
    Hw2SwCq = 0x017 "HW2SW_CQ",
    Rst2InitQp = 0x019 "RST2INIT_QP",
    Init2RtrQp = 0x01a "INIT2RTR_QP",
    Rtr2RtsQp = 0x01b "RTR2RTS_QP",
    Rts2RtsQp = 0x01c "RTS2RTS_QP",
    SqErr2RtsQp = 0x01d "SQERR2RTS_QP",
    ToErrQp = 0x01e "2ERR_QP",
    Rts2SqdQp = 0x01f "RTS2SQD_QP",
    Sqd2RtsQp = 0x020 "SQD2RTS_QP",
    ToRstQp = 0x021 "2RST_QP",
    QueryQp = 0x022 "QUERY_QP",
    ConfSpecialQp = 0x023 "CONF_SPECIAL_QP",
    MadIfc = 0x024 "MAD_IFC",
    ModifyCq = 0x02c "MODIFY_CQ",
    Init2InitQp = 0x02d "INIT2INIT_QP",
    SyncTpt = 0x02f "SYNC_TPT",
    DiagRprt = 0x030 "DIAG_RPRT",
    Nop = 0x031 "NOP",
    ModStatCfg = 0x034 "MOD_STAT_CFG",
    Sw2HwSrq = 0x035 "SW2HW_SRQ",
    Hw2SwSrq = 0x036 "HW2SW_SRQ",
    QuerySrq = 0x037 "QUERY_SRQ",
    Sqd2SqdQp = 0x038 "SQD2SQD_QP",
    ArmSrq = 0x040 "ARM_SRQ",
    QueryPort = 0x043 "QUERY_PORT",
    RunFw = 0xff6 "RUN_FW",
    EnableLam = 0xff8 "ENABLE_LAM",
    UnmapIcm = 0xff9 "UNMAP_ICM",
    MapIcm = 0xffa "MAP_ICM",
    UnmapIcmAux = 0xffb "UNMAP_ICM_AUX",
    MapIcmAux = 0xffc "MAP_ICM_AUX",
    SetIcmSize = 0xffd "SET_ICM_SIZE",
    UnmapFa = 0xffe "UNMAP_FA",
    MapFa = 0xfff "MAP_FA",
}

impl Opcode {
    /// The status with which a fault refuses this command.
    pub fn refusal(self) -> Status {
        match self {
            Self::MapIcm
            | Self::Sw2HwMpt
            | Self::Sw2HwEq
            | Self::Sw2HwCq
            | Self::Sw2HwSrq
            | Self::Rst2InitQp => Status::ExceedsLimit,
            // The one failure of a destroy after which mlx4 does not reset the adapter.
            Self::Hw2SwMpt => Status::RegionBound,
            _ => Status::BadResourceState,
        }
    }
}
