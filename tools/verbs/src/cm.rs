// SPDX-License-Identifier: GPL-2.0

//! librdmacm. An ID is given the number of its QP, so the QP can be of any context.

use crate::{
    c,
    context::load_error,
    handle::{is_readable, set_nonblocking, status, Handle},
    Errno, Memory, Result,
};
use nix::{
    libc,
    sys::socket::{SockaddrLike, SockaddrStorage},
};
use std::{
    ffi::c_int,
    net::SocketAddr,
    ptr,
    rc::Rc,
    slice,
    sync::OnceLock,
    time::{Duration, Instant},
};

static LIBRARY: OnceLock<Result<c::Rdmacm, String>> = OnceLock::new();

/// `rdma_destroy_event_channel`, with the result that other destroys have.
unsafe extern "C" fn destroy_channel(channel: *mut c::rdma_event_channel) -> c_int {
    if let Some(Ok(library)) = LIBRARY.get() {
        // SAFETY: The caller gives up a live channel that has no IDs.
        unsafe { library.rdma_destroy_event_channel(channel) };
    }
    0
}

/// Returns `address` as the library takes it. The library only reads it.
fn sockaddr(address: &SockaddrStorage) -> *mut c::sockaddr {
    address.as_ptr().cast_mut().cast()
}

/// An event, which has been acknowledged.
pub struct CmEvent {
    pub event_type: c::rdma_cm_event_type,
    pub status: i32,
    /// The `address` of its ID, or for a connect request that of the listener.
    pub id: usize,
    /// The new ID of a connect request.
    pub request: Option<CmId>,
    pub private_data: Vec<u8>,
}

/// An event channel.
#[derive(Clone)]
pub struct EventChannel {
    library: &'static c::Rdmacm,
    handle: Rc<Handle<c::rdma_event_channel>>,
}

impl EventChannel {
    /// The outer error says why librdmacm cannot be loaded.
    pub fn new() -> Result<Result<Self>, String> {
        // SAFETY: A library of this name has the ABI that the bindings describe, and is never unloaded.
        let load = || unsafe { c::Rdmacm::new("librdmacm.so.1") }.map_err(load_error);
        let library = LIBRARY.get_or_init(load).as_ref().map_err(String::clone)?;
        let destroy = ("rdma_destroy_event_channel", destroy_channel as _);
        // SAFETY: A channel points to nothing.
        let handle =
            unsafe { Handle::new(|| library.rdma_create_event_channel(), destroy, vec![]) };
        Ok(handle.and_then(|handle| {
            // SAFETY: A channel's descriptor is open.
            unsafe { set_nonblocking(handle.read(|channel| channel.fd)) }?;
            Ok(Self { library, handle })
        }))
    }

    /// Waits up to `limit` for an event, and tells whether there is one. It is left unread.
    pub fn has_event(&self, limit: Duration) -> Result<bool> {
        let millis = limit.as_millis().try_into().unwrap_or(c_int::MAX);
        is_readable(self.handle.read(|channel| channel.fd), millis)
    }

    /// Sends a command of `rdma_user_cm.h`, whose reply goes to the rest of `memory` from `offset`.
    fn send(
        &self,
        command: u32,
        before: &[u8],
        after: &[u8],
        memory: &Memory,
        offset: usize,
    ) -> Result {
        const REPLY_BYTES: u16 = 512;
        let reply = (memory.pointer(offset, REPLY_BYTES.into())? as u64).to_ne_bytes();
        let request = [before, &reply, after].concat();
        let lengths = [request.len() as u16, REPLY_BYTES].map(u16::to_ne_bytes);
        let bytes = [&command.to_ne_bytes(), lengths.as_flattened(), &request].concat();
        let fd = self.handle.read(|channel| channel.fd);
        // SAFETY: `bytes` is that long, and the kernel writes only to the reply, which is in `memory`.
        Errno::result(unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) }).map(drop)
    }

    /// Asks the kernel for an ID, with the reply at `offset` in `memory`. The library is not told.
    pub fn create_id_replying_to(&self, memory: &Memory, offset: usize) -> Result {
        const RDMA_USER_CM_CMD_CREATE_ID: u32 = 0;
        let port_space = [c::RDMA_PS_TCP as u16, 0, 0, 0].map(u16::to_ne_bytes);
        self.send(
            RDMA_USER_CM_CMD_CREATE_ID,
            &[0; 8],
            port_space.as_flattened(),
            memory,
            offset,
        )
    }

    /// The same for the next event.
    pub fn get_event_replying_to(&self, memory: &Memory, offset: usize) -> Result {
        const RDMA_USER_CM_CMD_GET_EVENT: u32 = 12;
        self.send(RDMA_USER_CM_CMD_GET_EVENT, &[], &[], memory, offset)
    }

    /// Waits up to `limit` for the next event.
    pub fn next_event(&self, limit: Duration) -> Result<Option<CmEvent>> {
        let start = Instant::now();
        let mut raw = ptr::null_mut();
        while let Err(errno) =
            // SAFETY: The channel is live, and `raw` may be written.
            status(unsafe { self.library.rdma_get_cm_event(self.handle.raw(), &mut raw) })
        {
            if errno != Errno::EAGAIN {
                return Err(errno);
            }
            if !self.has_event(limit.saturating_sub(start.elapsed()))? {
                return Ok(None);
            }
        }
        // SAFETY: The event is live until it is acknowledged. Both fields of its union begin with
        // the private data, which is null or has that length.
        let (event, private_data) = unsafe {
            let conn = (*raw).param.conn;
            let start = conn.private_data.cast::<u8>();
            let data = (!start.is_null())
                .then(|| slice::from_raw_parts(start, conn.private_data_len.into()));
            (raw.read(), data.unwrap_or_default().to_vec())
        };
        // SAFETY: It has not been acknowledged, and is not used again.
        unsafe { self.library.rdma_ack_cm_event(raw) };

        let is_request = event.event == c::RDMA_CM_EVENT_CONNECT_REQUEST;
        // SAFETY: The ID of a connect request is new, and is on this channel.
        let request = is_request.then(|| unsafe { CmId::adopt(self, || event.id) });
        Ok(Some(CmEvent {
            event_type: event.event,
            status: event.status,
            id: if is_request {
                event.listen_id
            } else {
                event.id
            } as usize,
            request: request.transpose()?,
            private_data,
        }))
    }
}

/// What one end tells the other.
#[derive(Clone, Copy)]
pub struct ConnParam<'a> {
    pub qpn: u32,
    /// The most READs outstanding in each direction.
    pub reads: u8,
    pub private_data: &'a [u8],
}

impl ConnParam<'_> {
    fn to_raw(self) -> Result<c::rdma_conn_param> {
        Ok(c::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self
                .private_data
                .len()
                .try_into()
                .map_err(|_| Errno::E2BIG)?,
            responder_resources: self.reads,
            initiator_depth: self.reads,
            flow_control: 0,
            retry_count: 7,
            rnr_retry_count: 7,
            srq: 0,
            qp_num: self.qpn,
        })
    }
}

/// An ID. No call of it blocks for an event, since it always has a channel.
pub struct CmId {
    library: &'static c::Rdmacm,
    handle: Rc<Handle<c::rdma_cm_id>>,
}

impl CmId {
    /// How long the resolution of an address or a route may take.
    const RESOLVE_MILLIS: c_int = 5000;

    /// # Safety
    ///
    /// `create` returns null, or a new ID on `channel`.
    unsafe fn adopt(
        channel: &EventChannel,
        create: impl FnOnce() -> *mut c::rdma_cm_id,
    ) -> Result<Self> {
        let library = channel.library;
        let destroy = ("rdma_destroy_id", library.rdma_destroy_id);
        // SAFETY: By the contract. Its context is the library's own, which counts the IDs on it.
        let handle = unsafe { Handle::new(create, destroy, vec![channel.handle.clone()]) }?;
        Ok(Self { library, handle })
    }

    pub fn new(channel: &EventChannel, port_space: c::rdma_port_space) -> Result<Self> {
        let mut id = ptr::null_mut();
        // SAFETY: The channel is live, and `id` is set only on success.
        unsafe {
            Self::adopt(channel, || {
                channel.library.rdma_create_id(
                    channel.handle.raw(),
                    &mut id,
                    ptr::null_mut(),
                    port_space,
                );
                id
            })
        }
    }

    /// Returns the number by which events name it.
    pub fn address(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Returns the port that it is bound to.
    pub fn port(&self) -> u16 {
        // SAFETY: The ID is live.
        u16::from_be(unsafe { self.library.rdma_get_src_port(self.handle.raw()) })
    }

    /// Returns the name of the device that it is bound to.
    pub fn device_name(&self) -> Option<String> {
        // SAFETY: The context of a live ID is null or live, and so is the device of that.
        let device = unsafe { self.handle.read(|id| id.verbs).as_ref()?.device.as_ref() }?;
        let name = device
            .name
            .iter()
            .map(|character| character.to_ne_bytes()[0]);
        String::from_utf8(name.take_while(|&byte| byte != 0).collect()).ok()
    }

    /// Sets an option of the level `RDMA_OPTION_ID`.
    pub fn set_option(&self, name: u32, value: &[u8]) -> Result {
        let level = c::RDMA_OPTION_ID as c_int;
        let start = value.as_ptr().cast_mut().cast();
        // SAFETY: The ID is live, and the value has that length and is only read.
        status(unsafe {
            self.library.rdma_set_option(
                self.handle.raw(),
                level,
                name as c_int,
                start,
                value.len(),
            )
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result {
        // SAFETY: The ID is live, and the address is as long as its family says.
        status(unsafe {
            self.library
                .rdma_bind_addr(self.handle.raw(), sockaddr(&address.into()))
        })
    }

    pub fn listen(&self, backlog: i32) -> Result {
        // SAFETY: The ID is live.
        status(unsafe { self.library.rdma_listen(self.handle.raw(), backlog) })
    }

    pub fn resolve_addr(&self, source: SocketAddr, destination: SocketAddr) -> Result {
        let [source, destination] = [source, destination].map(SockaddrStorage::from);
        // SAFETY: The ID is live, and each address is as long as its family says.
        status(unsafe {
            self.library.rdma_resolve_addr(
                self.handle.raw(),
                sockaddr(&source),
                sockaddr(&destination),
                Self::RESOLVE_MILLIS,
            )
        })
    }

    pub fn resolve_route(&self) -> Result {
        self.require_device()?;
        // SAFETY: The ID is live, and has a device.
        status(unsafe {
            self.library
                .rdma_resolve_route(self.handle.raw(), Self::RESOLVE_MILLIS)
        })
    }

    /// Fails for an ID that has no device, which the library would follow a null pointer to.
    fn require_device(&self) -> Result {
        self.device_name().map(drop).ok_or(Errno::ENODEV)
    }

    pub fn connect(&self, param: ConnParam<'_>) -> Result {
        self.require_device()?;
        let mut param = param.to_raw()?;
        // SAFETY: The ID is live and has a device, and the private data has that length.
        status(unsafe { self.library.rdma_connect(self.handle.raw(), &mut param) })
    }

    pub fn accept(&self, param: ConnParam<'_>) -> Result {
        self.require_device()?;
        let mut param = param.to_raw()?;
        // SAFETY: The ID is live and has a device, and the private data has that length.
        status(unsafe { self.library.rdma_accept(self.handle.raw(), &mut param) })
    }

    pub fn reject(&self, private_data: &[u8]) -> Result {
        let length = private_data.len().try_into().map_err(|_| Errno::E2BIG)?;
        // SAFETY: The ID is live, and the private data has that length.
        status(unsafe {
            self.library
                .rdma_reject(self.handle.raw(), private_data.as_ptr().cast(), length)
        })
    }

    /// Answers `RDMA_CM_EVENT_CONNECT_RESPONSE`.
    pub fn establish(&self) -> Result {
        // SAFETY: The ID is live.
        status(unsafe { self.library.rdma_establish(self.handle.raw()) })
    }

    /// Says that the QP has received a message before the connection was established.
    pub fn notify(&self) -> Result {
        // SAFETY: The ID is live.
        status(unsafe {
            self.library
                .rdma_notify(self.handle.raw(), c::IBV_EVENT_COMM_EST)
        })
    }

    pub fn disconnect(&self) -> Result {
        self.require_device()?;
        // SAFETY: The ID is live, and has a device.
        status(unsafe { self.library.rdma_disconnect(self.handle.raw()) })
    }

    /// Returns the attributes and the mask that take its QP to `state`.
    pub fn qp_attr(&self, state: c::ibv_qp_state) -> Result<(c::ibv_qp_attr, c::ibv_qp_attr_mask)> {
        let mut attr = c::ibv_qp_attr {
            qp_state: state,
            ..Default::default()
        };
        let mut mask = 0;
        // SAFETY: The ID is live, and both results may be written.
        status(unsafe {
            self.library
                .rdma_init_qp_attr(self.handle.raw(), &mut attr, &mut mask)
        })?;
        attr.qp_state = state;
        Ok((attr, mask as u32))
    }

    /// Moves it to another channel, with the events that have not been read.
    pub fn migrate(&self, channel: &EventChannel) -> Result {
        self.handle.keep(channel.handle.clone());
        // SAFETY: The ID is live and keeps the channel, and all its events are acknowledged.
        status(unsafe {
            self.library
                .rdma_migrate_id(self.handle.raw(), channel.handle.raw())
        })
    }

    pub fn join(&self, group: SocketAddr) -> Result {
        // SAFETY: The ID is live, and the address is as long as its family says.
        status(unsafe {
            self.library.rdma_join_multicast(
                self.handle.raw(),
                sockaddr(&group.into()),
                ptr::null_mut(),
            )
        })
    }

    pub fn leave(&self, group: SocketAddr) -> Result {
        // SAFETY: The ID is live, the address is as long as its family says, and all events are
        // acknowledged.
        status(unsafe {
            self.library
                .rdma_leave_multicast(self.handle.raw(), sockaddr(&group.into()))
        })
    }
}
