//! The calls that can be made to fail, and how they can.

use borsh::{BorshDeserialize, BorshSerialize};

/// An error number and its name.
pub type NamedErrno = (&'static str, i32);

macro_rules! calls {
    ($($call:ident $name:literal $(| $variant:literal)*: $($errno:ident)*;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
        pub enum Call {
            $($call,)*
        }

        impl Call {
            pub const ALL: &[Self] = &[$(Self::$call),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$call => $name,)*
                }
            }

            /// The functions that reach a device as this call does, and are counted with it.
            pub fn variants(self) -> &'static [&'static str] {
                match self {
                    $(Self::$call => &[$($variant),*],)*
                }
            }

            /// What the call can give although its arguments are right. The first is the default.
            pub fn errnos(self) -> &'static [NamedErrno] {
                match self {
                    $(Self::$call => &[$((stringify!($errno), libc::$errno)),*],)*
                }
            }
        }
    };
}

// Every verb that enters the kernel gives EIO once its device has gone. Any call that takes a size
// or an attribute gives EINVAL on a device with lower limits.
calls! {
    GetDeviceList "ibv_get_device_list": ENOMEM;
    OpenDevice "ibv_open_device": ENOMEM EMFILE ENFILE EACCES EPERM ENOENT ENODEV EINVAL EAGAIN EIO;
    ImportDevice "ibv_import_device": ENOMEM EMFILE ENFILE ENODEV EOPNOTSUPP EINVAL EIO;
    QueryDevice "ibv_query_device" | "ibv_query_device_ex": EIO ENOMEM EINVAL;
    QueryPort "ibv_query_port": EIO ENOMEM EINVAL ENODEV;
    QueryGid "ibv_query_gid" | "ibv_query_gid_ex": EIO ENOMEM EINVAL ENODATA;
    QueryGidTable "ibv_query_gid_table": EIO ENOMEM EINVAL;
    QueryPkey "ibv_query_pkey": ENOENT EMFILE ENFILE ENOMEM;
    QueryRtValues "ibv_query_rt_values_ex": EOPNOTSUPP EINVAL;
    GetAsyncEvent "ibv_get_async_event": EINTR EIO;
    AllocPd "ibv_alloc_pd": ENOMEM EAGAIN EINVAL EIO;
    DeallocPd "ibv_dealloc_pd": EBUSY EIO;
    ImportPd "ibv_import_pd": ENOMEM EOPNOTSUPP EIO;
    AllocParentDomain "ibv_alloc_parent_domain": ENOMEM EOPNOTSUPP EINVAL;
    AllocTd "ibv_alloc_td": ENOMEM EOPNOTSUPP EINVAL;
    DeallocTd "ibv_dealloc_td": EBUSY;
    RegMr "ibv_reg_mr" | "ibv_reg_mr_iova" | "ibv_reg_mr_iova2" | "ibv_reg_mr_ex" | "ibv_reg_buf_mr"
        | "rdma_reg_msgs" | "rdma_reg_read" | "rdma_reg_write":
        ENOMEM EFAULT EPERM EAGAIN EINVAL EOPNOTSUPP EIO;
    RegDmabufMr "ibv_reg_dmabuf_mr": ENOMEM EOPNOTSUPP EPROTONOSUPPORT EINVAL EIO;
    RegDmMr "ibv_reg_dm_mr": ENOMEM EOPNOTSUPP EINVAL EIO;
    AllocNullMr "ibv_alloc_null_mr": ENOMEM EOPNOTSUPP;
    ImportMr "ibv_import_mr": ENOMEM EOPNOTSUPP EIO;
    ReregMr "ibv_rereg_mr": ENOMEM EFAULT EPERM EBUSY EINVAL EOPNOTSUPP EIO;
    AdviseMr "ibv_advise_mr": EOPNOTSUPP ENOMEM EFAULT EPERM ENOENT EINVAL EIO;
    DeregMr "ibv_dereg_mr" | "rdma_dereg_mr": EBUSY EINVAL EIO;
    AllocDm "ibv_alloc_dm": ENOMEM EOPNOTSUPP EINVAL EIO;
    ImportDm "ibv_import_dm": ENOMEM EOPNOTSUPP EIO;
    MemcpyToDm "ibv_memcpy_to_dm": EINVAL;
    MemcpyFromDm "ibv_memcpy_from_dm": EINVAL;
    DmExportDmabufFd "ibv_dm_export_dmabuf_fd": EMFILE ENFILE ENOMEM EOPNOTSUPP EIO;
    FreeDm "ibv_free_dm": EBUSY EIO;
    AllocMw "ibv_alloc_mw": ENOMEM EOPNOTSUPP EINVAL EIO;
    BindMw "ibv_bind_mw": ENOMEM EOPNOTSUPP EINVAL;
    DeallocMw "ibv_dealloc_mw": EIO EINVAL;
    CreateCompChannel "ibv_create_comp_channel": EMFILE ENFILE ENOMEM EIO;
    CreateCq "ibv_create_cq" | "ibv_create_cq_ex": ENOMEM EAGAIN EINVAL EOPNOTSUPP EIO;
    ResizeCq "ibv_resize_cq": ENOMEM EINVAL EOPNOTSUPP EIO;
    ModifyCq "ibv_modify_cq": EOPNOTSUPP EINVAL EIO;
    PollCq "ibv_poll_cq" | "ibv_start_poll": EINVAL EIO;
    ReqNotifyCq "ibv_req_notify_cq": EIO;
    GetCqEvent "ibv_get_cq_event": EINTR EIO;
    DestroyCq "ibv_destroy_cq": EBUSY EIO;
    CreateQp "ibv_create_qp" | "ibv_create_qp_ex" | "rdma_create_qp" | "rdma_create_qp_ex":
        ENOMEM EAGAIN EPERM EINVAL EOPNOTSUPP EIO;
    ModifyQp "ibv_modify_qp": EINVAL ETIMEDOUT ENETUNREACH ENODATA ENODEV ENOMEM EOPNOTSUPP EIO;
    ModifyQpRateLimit "ibv_modify_qp_rate_limit": EOPNOTSUPP EINVAL ENOSPC ENOMEM EIO;
    QueryQp "ibv_query_qp": ENOMEM EINVAL EIO;
    DestroyQp "ibv_destroy_qp": EBUSY EIO;
    PostSend "ibv_post_send" | "rdma_post_send" | "rdma_post_read" | "rdma_post_write"
        | "rdma_post_ud_send": ENOMEM EINVAL EOPNOTSUPP EIO;
    WrComplete "ibv_wr_complete": ENOMEM EINVAL EOPNOTSUPP EIO;
    PostRecv "ibv_post_recv" | "rdma_post_recv": ENOMEM EINVAL;
    CreateSrq "ibv_create_srq" | "ibv_create_srq_ex" | "rdma_create_srq":
        ENOMEM EAGAIN EINVAL EOPNOTSUPP EIO;
    ModifySrq "ibv_modify_srq": EINVAL ENOMEM EOPNOTSUPP EIO;
    QuerySrq "ibv_query_srq": ENOMEM EIO;
    PostSrqRecv "ibv_post_srq_recv": ENOMEM EINVAL;
    DestroySrq "ibv_destroy_srq": EBUSY EIO;
    OpenXrcd "ibv_open_xrcd": ENOMEM EOPNOTSUPP EAGAIN EINVAL EIO;
    CloseXrcd "ibv_close_xrcd": EBUSY EIO;
    OpenQp "ibv_open_qp": EINVAL ENOMEM EOPNOTSUPP EIO;
    CreateAh "ibv_create_ah" | "ibv_create_ah_from_wc":
        ENOMEM ETIMEDOUT ENETUNREACH ENODATA ENODEV EAGAIN EINVAL EIO;
    DestroyAh "ibv_destroy_ah": EIO;
    AttachMcast "ibv_attach_mcast": ENOMEM EINVAL EOPNOTSUPP EIO;
    DetachMcast "ibv_detach_mcast": EINVAL EIO;
    CreateEventChannel "rdma_create_event_channel": EMFILE ENFILE ENOMEM EACCES ENOENT ENODEV;
    CreateId "rdma_create_id": ENOMEM EINVAL;
    BindAddr "rdma_bind_addr": EADDRINUSE EADDRNOTAVAIL ENODEV EACCES EAFNOSUPPORT ENOMEM EINVAL;
    ResolveAddr "rdma_resolve_addr":
        ENOMEM ENODEV EADDRINUSE EADDRNOTAVAIL ENETUNREACH EAFNOSUPPORT EINVAL;
    ResolveRoute "rdma_resolve_route": ENOMEM ENODEV EINVAL;
    Listen "rdma_listen": EADDRINUSE EADDRNOTAVAIL ENOMEM EINVAL;
    Connect "rdma_connect": ENOMEM ENODEV EINVAL;
    Accept "rdma_accept": ENOMEM EINVAL;
    Establish "rdma_establish": ENOMEM EINVAL;
    Reject "rdma_reject": ENOMEM EINVAL;
    Disconnect "rdma_disconnect": EINVAL;
    Notify "rdma_notify": EISCONN EINVAL;
    SetOption "rdma_set_option": ENOMEM ENOSYS EINVAL;
    InitQpAttr "rdma_init_qp_attr": EINVAL;
    JoinMulticast "rdma_join_multicast": ENOMEM ENODEV EADDRNOTAVAIL EINVAL;
    MigrateId "rdma_migrate_id": ENOENT EINVAL;
    ResolveAddrinfo "rdma_resolve_addrinfo": ENOMEM EOPNOTSUPP EINVAL;
    WriteCmEvent "rdma_write_cm_event": ENOMEM EINVAL;
    GetCmEvent "rdma_get_cm_event": EINTR ENOMEM;
}

impl Call {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.name() == name || it.variants().contains(&name))
    }

    /// Whether a program may make the call for each message.
    pub fn is_data_path(self) -> bool {
        use Call::*;
        matches!(self, PostSend | WrComplete | PostRecv | PostSrqRecv | BindMw)
            || matches!(self, PollCq | ReqNotifyCq | GetCqEvent | MemcpyToDm | MemcpyFromDm)
    }

    /// Whether an object has to stay if the call fails.
    pub fn releases(self) -> bool {
        use Call::*;
        matches!(self, DeallocPd | DeallocTd | DeregMr | FreeDm | DeallocMw | DetachMcast)
            || matches!(self, DestroyCq | DestroyQp | DestroySrq | DestroyAh)
    }
}

/// A status that any send request can end with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendStatus {
    /// Its name in `enum ibv_wc_status`, without `IBV_WC_`.
    pub name: &'static str,
    pub number: u8,
    pub needs_rc: bool,
}

impl SendStatus {
    pub const LOC_QP_OP_ERR: Self = Self { name: "LOC_QP_OP_ERR", number: 2, needs_rc: false };
    pub const RETRY_EXC_ERR: Self = Self { name: "RETRY_EXC_ERR", number: 12, needs_rc: true };
    pub const ALL: &[Self] = &[
        Self { name: "LOC_LEN_ERR", number: 1, needs_rc: false },
        Self::LOC_QP_OP_ERR,
        Self { name: "LOC_PROT_ERR", number: 4, needs_rc: false },
        Self { name: "REM_INV_REQ_ERR", number: 9, needs_rc: true },
        Self { name: "REM_ACCESS_ERR", number: 10, needs_rc: true },
        Self { name: "REM_OP_ERR", number: 11, needs_rc: true },
        Self::RETRY_EXC_ERR,
        Self { name: "RNR_RETRY_EXC_ERR", number: 13, needs_rc: true },
    ];
}
