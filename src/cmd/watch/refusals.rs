// SPDX-License-Identifier: GPL-2.0

//! Catches other consumers' refused verbs, with what was refused further down in the same call.
//!
//! The hooked calls of a thread nest. The outermost is the verb, and the others are evidence.

use super::{
    slots::{self, Slot, Slots},
    verbs::{pointer, Method, Verb, MAX_SIZES},
};
use crate::{
    drivers::{
        internals::icm::{CommandError, IcmDecoder, IcmEvent},
        Internals,
    },
    ib::{Device, Owner},
    ledger::analysis::shortage::is_shortage_errno,
    sys::{
        self,
        layout::{Address, Layouts, PAGE_SIZE},
        LockedMemory,
    },
    trace::{Call, Context, Function, ReturnHandler, ReturnHooks},
    util::{
        btf::{Argument, Member},
        error::DetailedError,
        hash_table::Table,
    },
};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The most sorts of refusal in each of the two lists.
pub(super) const MAX_SORTS: usize = 256;
/// The most threads that can be inside a verb at once.
const MAX_THREADS: usize = 2048;

/// Pins `(device, address, size)` of a process. A kernel has one of the two.
pub(super) const PINS: [Function; 2] = [Function(c"__ib_umem_get_va"), Function(c"ib_umem_get")];
/// Charges `(object, device, resource)` to the caller's cgroup.
const CHARGE: Function = Function(c"ib_core:ib_rdmacg_try_charge");
const RESOURCE: Argument = Argument { index: 2, size: 4 };
const RDMACG_RESOURCE_HCA_HANDLE: u64 = 0;
const EREMOTEIO: c_int = -121;

// What a driver's own ioctls, such as those of DEVX, show as.
static PIN_MEMORY: Verb = Verb::named("pin_memory");
static ALLOC_UAR: Verb = Verb::named("alloc_uar");
static CREATE_OBJECT: Verb = Verb::named("create_object");
static COMMAND: Verb = Verb::named("firmware_command");

/// A request to pin memory that would have gone past the process's limit. All are in bytes.
#[derive(Clone, Copy)]
pub(super) struct OverLimit {
    pub(super) needed: u64,
    pub(super) pinned: u64,
    pub(super) limit: u64,
}

/// The first refusal of one sort.
pub(super) struct Refusal {
    pub(super) time: u64,
    pub(super) verb: &'static Verb,
    pub(super) owner: Owner,
    pub(super) errno: Error,
    /// Absent if it was refused before the driver was asked.
    pub(super) sizes: Option<[u64; MAX_SIZES]>,
    /// The first size that is above what the device advertises, and that limit.
    pub(super) oversize: Option<(&'static str, u64)>,
    pub(super) over_limit: Option<OverLimit>,
    pub(super) over_cgroup_limit: bool,
    /// Whether a doorbell page or a doorbell record was refused.
    pub(super) no_doorbell: bool,
    /// If it was a record, the pages for such records that were unmapped.
    pub(super) unused_doorbell_pages: Option<u16>,
    /// The last command that the firmware refused.
    pub(super) command: Option<(u16, CommandError)>,
}

impl Refusal {
    /// Tells whether something was seen to run out.
    pub(super) fn is_shortage(&self) -> bool {
        let is_of_firmware = self.command.is_some() && self.oversize.is_none();
        // A command by itself can be any program's query, whose success is not followed.
        let is_verb = self.verb.name != COMMAND.name;
        self.over_limit.is_some()
            || self.over_cgroup_limit
            || self.no_doorbell
            || is_of_firmware && is_verb && is_shortage_errno(self.errno)
    }

    /// Tells whether it is of a create within the advertised sizes, with the errno of a shortage.
    pub(super) fn may_be_shortage(&self) -> bool {
        let is_create = self.verb.object.is_some() || self.verb.name == Verb::open_device().name;
        is_create && self.oversize.is_none() && is_shortage_errno(self.errno)
    }

    fn key(&self) -> u64 {
        let causes = [
            self.oversize.is_some(),
            self.over_limit.is_some(),
            self.over_cgroup_limit,
            self.no_doorbell,
            self.command.is_some(),
        ];
        slots::key(&(self.owner, self.verb.name, self.errno.to_errno(), causes))
    }
}

/// Whether the owner has been granted the same verb after a refusal.
#[derive(Default)]
pub(super) struct Recovery {
    /// The time of the first refusal since it last was, or 0.
    pub(super) refused_since: AtomicU64,
    /// Whether it ever was.
    pub(super) has_recovered: AtomicBool,
}

pub(super) type RefusalSlot = Slot<Refusal, Recovery>;

// The words that are kept for a thread while it is inside a hooked call.
const DEPTH: usize = 0;
/// 1 for a refused doorbell page. For a refused record, [`NO_RECORD`] plus the unmapped pages.
const NO_DOORBELL: usize = 1;
const PACKED_COMMAND: usize = 2;
/// This and the next two are an [`OverLimit`].
const NEEDED: usize = 3;
const SIZES: usize = 6;
const WORDS: usize = SIZES + MAX_SIZES;

const NO_RECORD: u64 = 2;

/// The calls that are particular to a driver.
struct DriverCalls {
    device: Address,
    doorbell: Option<Function>,
    commands: &'static [Function],
    decoder: KBox<dyn IcmDecoder>,
}

impl DriverCalls {
    #[inline(never)]
    fn of(device: &Device, layouts: &Layouts) -> Result<Option<Self>, DetailedError> {
        let internals = Internals::of(device);
        let Some(icm) = &internals.icm else {
            return Ok(None);
        };
        let located = internals.locate(device, layouts)?;
        let hooks = icm.refusals.as_ref().unwrap_or(&icm.commands);
        Ok(Some(Self {
            device: located.address,
            doorbell: internals.queues.as_ref().and_then(|queues| queues.doorbell),
            commands: hooks.functions,
            decoder: (hooks.decoder)(&located)?,
        }))
    }
}

/// The way from the argument of [`CHARGE`] to the type of its object.
struct ChargeLayout {
    charge: Member,
    object_type: Member,
    id: Member,
}

pub(super) struct Refusals {
    device: Address,
    methods: KVec<Method>,
    charge: Option<ChargeLayout>,
    driver: Result<Option<DriverCalls>, DetailedError>,
    threads: Table<WORDS>,
    /// Those that are or may be shortages, and then the rest, which must not crowd them out.
    pub(super) lists: [Slots<Refusal, Recovery>; 2],
}

impl Refusals {
    #[inline(never)]
    fn new(device: &Device, layouts: &Layouts) -> Result<Arc<Self>, DetailedError> {
        let address = Address(device.as_ptr() as u64);
        let types = layouts.of("ib_core")?;
        let charge = || {
            Some(ChargeLayout {
                charge: types.member("ib_uobject.cg_obj")?,
                object_type: types.member("ib_uobject.uapi_object")?,
                id: types.member("uverbs_api_object.id")?,
            })
        };
        let list = || Slots::new(MAX_SORTS, || Ok(Recovery::default()));
        let refusals = Self {
            device: address,
            methods: Method::all(address, &types)?,
            charge: charge(),
            driver: DriverCalls::of(device, layouts),
            threads: Table::new(MAX_THREADS)?,
            lists: [list()?, list()?],
        };
        Ok(Arc::new(refusals, GFP_KERNEL)?)
    }

    /// Starts to catch the refusals on `device`.
    #[inline(never)]
    pub(super) fn hook(
        device: &Device,
        layouts: &Layouts,
    ) -> Result<ReturnHooks<Arc<Self>>, DetailedError> {
        let this = Self::new(device, layouts)?;
        let mut targets = KVec::new();
        for method in &this.methods {
            targets.push((method.function, Some(method.address)), GFP_KERNEL)?;
        }
        let driver = this.driver();
        let commands = driver.map_or(&[][..], |driver| driver.commands);
        let doorbell = driver.and_then(|driver| driver.doorbell);
        for functions in [&PINS, &[CHARGE][..], commands, doorbell.as_slice()] {
            for &function in functions {
                targets.push((function, None), GFP_KERNEL)?;
            }
        }
        ReturnHooks::of_existing(&targets, this)
    }

    fn driver(&self) -> Option<&DriverCalls> {
        self.driver.as_ref().ok()?.as_ref()
    }

    /// Says why the driver's firmware commands and doorbell pages are not seen, if it has any.
    pub(super) fn driver_error(&self) -> Option<&DetailedError> {
        self.driver.as_ref().err()
    }

    /// Returns how many calls were not followed, since too many threads were inside verbs.
    pub(super) fn lost(&self) -> u64 {
        self.threads.lost()
    }

    fn method(&self, call: &Call<'_>) -> Option<&Method> {
        let mut methods = self.methods.iter();
        methods.find(|method| method.function == call.function)
    }

    fn is_doorbell(&self, call: &Call<'_>) -> bool {
        self.driver().and_then(|driver| driver.doorbell) == Some(call.function)
    }

    /// Returns the verb that `call` stands for if it is the outermost, unless it is for another
    /// device. Which device a command is for shows only when it is decoded.
    fn verb(&self, call: &Call<'_>) -> Option<&'static Verb> {
        if let Some(method) = self.method(call) {
            (method.device(call)? == self.device).then_some(method.verb)
        } else if PINS.contains(&call.function) {
            (pointer(call, 0) == self.device).then_some(&PIN_MEMORY)
        } else if call.function == CHARGE {
            let verb = || self.charged_verb(call).unwrap_or(&CREATE_OBJECT);
            (pointer(call, 1) == self.device).then(verb)
        } else if self.is_doorbell(call) {
            (pointer(call, 0) == self.driver()?.device).then_some(&ALLOC_UAR)
        } else {
            Some(&COMMAND)
        }
    }

    fn charged_verb(&self, call: &Call<'_>) -> Option<&'static Verb> {
        if call.get(RESOURCE) == RDMACG_RESOURCE_HCA_HANDLE {
            return Some(Verb::open_device());
        }
        let layout = self.charge.as_ref()?;
        let object = pointer(call, 0).container(layout.charge);
        Verb::creating(object.follow(layout.object_type)?.number(layout.id)?)
    }

    /// Returns the errno of `call` if it was refused, and adds what that shows to `words`.
    fn examine(&self, call: &Call<'_>, words: &[AtomicU64; WORDS]) -> Option<Error> {
        if let Some(method) = self.method(call) {
            return if method.verb.returns_pointer() {
                call.pointer_error()
            } else {
                call.error()
            };
        }
        if PINS.contains(&call.function) {
            let error = call.pointer_error()?;
            if let Some(over) = over_limit(call).filter(|_| error == ENOMEM || error == EPERM) {
                let values = [over.needed, over.pinned, over.limit];
                for (word, value) in words[NEEDED..SIZES].iter().zip(values) {
                    word.store(value, Relaxed);
                }
            }
            return Some(error);
        }
        if call.function == CHARGE {
            return call.error();
        }
        if self.is_doorbell(call) {
            let error = call.error()?;
            words[NO_DOORBELL].store(is_shortage_errno(error).into(), Relaxed);
            return Some(error);
        }
        match self.driver()?.decoder.decode(call)? {
            IcmEvent::Refused(opcode, answer) => {
                words[PACKED_COMMAND].store(answer.pack(opcode), Relaxed);
            }
            IcmEvent::NoDoorbell(pages) => {
                words[NO_DOORBELL].store(NO_RECORD + u64::from(pages), Relaxed);
            }
            _ => return None,
        }
        // That is what DEVX returns for any status.
        Some(call.error().unwrap_or(Error::from_errno(EREMOTEIO)))
    }

    /// Returns who has made `call`, unless that is a kernel thread that works for nobody known.
    fn owner(&self, call: &Call<'_>) -> Option<Owner> {
        let module = self.method(call).and_then(|method| method.module(call));
        module.or_else(|| (!Context::current().is_kernel()).then(Owner::current)?)
    }

    #[inline(never)]
    fn refused(&self, call: &Call<'_>, errno: Error, words: &[u64; WORDS]) -> Option<()> {
        let [_, no_doorbell, command, needed, pinned, limit, sizes @ ..] = *words;
        let method = self.method(call);
        let verb = self.verb(call)?;
        let limits = method.map(|method| method.max).unwrap_or_default();
        let mut asked = verb.sizes.iter().zip(sizes).zip(limits);
        let refusal = Refusal {
            time: sys::now(),
            verb,
            owner: self.owner(call)?,
            errno,
            sizes: method.map(|_| sizes),
            oversize: asked
                .find_map(|((size, value), max)| Some((size.key, max.filter(|&max| value > max)?))),
            over_limit: (needed != 0).then_some(OverLimit {
                needed,
                pinned,
                limit,
            }),
            over_cgroup_limit: call.function == CHARGE && errno == EAGAIN,
            no_doorbell: no_doorbell != 0,
            unused_doorbell_pages: no_doorbell.checked_sub(NO_RECORD).map(|pages| pages as u16),
            command: CommandError::unpack(command),
        };
        let [shortages, others] = &self.lists;
        let list = if refusal.is_shortage() || refusal.may_be_shortage() {
            shortages
        } else {
            others
        };
        let time = refusal.time;
        let since = &list.record(refusal.key(), |_| refusal)?.extra.refused_since;
        // An earlier time stands.
        let _ = since.compare_exchange(0, time, Relaxed, Relaxed);
        Some(())
    }

    #[inline(never)]
    fn granted(&self, call: &Call<'_>) -> Option<()> {
        let verb = self.verb(call)?;
        // After the charge for a verb, its method can still refuse.
        if call.function == CHARGE && verb.name != CREATE_OBJECT.name || verb.name == COMMAND.name {
            return None;
        }
        let mut owner = None;
        for list in &self.lists {
            for (slot, first) in list.iter() {
                let is_open = slot.extra.refused_since.load(Relaxed) != 0;
                if !is_open || first.verb.name != verb.name {
                    continue;
                }
                if *owner.get_or_insert_with(|| self.owner(call)) == Some(first.owner) {
                    slot.extra.refused_since.store(0, Relaxed);
                    slot.extra.has_recovered.store(true, Relaxed);
                }
            }
        }
        Some(())
    }
}

/// Tells whether a call of one of [`PINS`] has asked for more than the caller may pin.
fn over_limit(call: &Call<'_>) -> Option<OverLimit> {
    let (start, size) = (pointer(call, 1).0, pointer(call, 2).0);
    let end = (start % PAGE_SIZE).checked_add(size)?;
    let locked = LockedMemory::of(Owner::current()?.pid?)?;
    let over = OverLimit {
        needed: end.checked_next_multiple_of(PAGE_SIZE)?,
        pinned: locked.pinned,
        limit: locked.limit?,
    };
    (over.pinned.saturating_add(over.needed) > over.limit).then_some(over)
}

impl ReturnHandler for Arc<Refusals> {
    const SEES_ENTRY: bool = true;

    /// A run beside the watch is refused on purpose, and explains that itself.
    fn wants(&self, _site: usize) -> bool {
        Context::current().is_task() && !sys::thread::is_own()
    }

    fn entered(&self, call: &Call<'_>) {
        let thread = Context::current().id();
        if let Some(words) = self.threads.get(thread) {
            words[DEPTH].fetch_add(1, Relaxed);
        } else if self.wants(call.site) && self.verb(call).is_some() {
            let mut words = [0; WORDS];
            words[DEPTH] = 1;
            if let Some(method) = self.method(call) {
                words[SIZES..].copy_from_slice(&method.sizes(call));
            }
            self.threads.insert(thread, words);
        }
    }

    fn returned(&self, call: &Call<'_>) {
        let thread = Context::current().id();
        let Some(words) = self.threads.get(thread) else {
            return;
        };
        let errno = self.examine(call, words);
        if words[DEPTH].fetch_sub(1, Relaxed) > 1 {
            return;
        }
        match (self.threads.take(thread), errno) {
            (Some(words), Some(errno)) => self.refused(call, errno, &words),
            _ => self.granted(call),
        };
    }
}
