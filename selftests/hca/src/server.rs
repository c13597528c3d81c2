// SPDX-License-Identifier: GPL-2.0

//! The vfio-user end: presents one model to one QEMU as a PCI function.
//!
//! Every access arrives on one socket and is finished before the next is read, so requests in the
//! control window are ordered with the driver's commands.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use vfio_bindings::bindings::vfio::{
    vfio_region_info, VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX,
    VFIO_PCI_BAR2_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
    VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ,
    VFIO_REGION_INFO_FLAG_WRITE,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};

use crate::control::Window;
use crate::firmware::Firmware;
use crate::host::Host;
use crate::memory::Access;
use crate::pci::{self, Config, Identity};

/// The resolution of delays that faults introduce. No command waits for a tick.
const SLOW_TICK: Duration = Duration::from_millis(50);
/// The resolution of retries and flushes, which no doorbell announces.
const FAST_TICK: Duration = Duration::from_millis(2);

struct Function {
    firmware: Box<dyn Firmware>,
    host: Host,
    config: Config,
    window: Window,
    /// Whether the timer thread is waiting for a fast tick.
    ticks_fast: bool,
}

/// The function, shared between the socket thread and the timer thread.
#[derive(Clone)]
struct Shared {
    function: Arc<Mutex<Function>>,
    /// Ends the wait for a slow tick.
    timer_started: Arc<Condvar>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Function> {
        self.function.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tick_for_ever(&self) {
        let mut function = self.lock();
        loop {
            function.ticks_fast = function.firmware.has_timers();
            let period = if function.ticks_fast {
                FAST_TICK
            } else {
                SLOW_TICK
            };
            let woken = self.timer_started.wait_timeout(function, period);
            (function, _) = woken.unwrap_or_else(PoisonError::into_inner);
            let Function { firmware, host, .. } = &mut *function;
            firmware.tick(host, Instant::now());
        }
    }
}

impl ServerBackend for Shared {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let offset = usize::try_from(offset).map_err(io::Error::other)?;
        let function = &mut *self.lock();
        data.fill(0);
        match region {
            VFIO_PCI_BAR0_REGION_INDEX => function.firmware.read(offset, data),
            VFIO_PCI_CONFIG_REGION_INDEX => {
                function.config.read(offset, data);
                function.window.read(offset, data);
            }
            _ => {}
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let offset = usize::try_from(offset).map_err(io::Error::other)?;
        let Function {
            firmware,
            host,
            config,
            window,
            ticks_fast,
        } = &mut *self.lock();
        match (region, data.try_into()) {
            (VFIO_PCI_BAR0_REGION_INDEX, Ok(word)) => firmware.write(host, offset, word),
            (VFIO_PCI_BAR0_REGION_INDEX | VFIO_PCI_BAR2_REGION_INDEX, _) => {
                firmware.doorbell(host, offset, data);
            }
            (VFIO_PCI_CONFIG_REGION_INDEX, _) => {
                config.write(offset, data);
                window.write(firmware.as_mut(), host, offset, data);
            }
            _ => {}
        }
        if !*ticks_fast && firmware.has_timers() {
            *ticks_fast = true;
            self.timer_started.notify_one();
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROM comes without a file, and no driver points the adapter at it.
        let Some(file) = file else { return Ok(()) };
        let access = Access {
            read: flags.contains(DmaMapFlags::READ),
            write: flags.contains(DmaMapFlags::WRITE),
        };
        let memory = &mut self.lock().host.memory;
        memory.map(address, size, file, offset, access)
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            self.lock().host.memory.unmap(0, u64::MAX);
        } else {
            self.lock().host.memory.unmap(address, size);
        }
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.lock().firmware.reset();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX {
            return Ok(());
        }
        let host = &mut self.lock().host;
        if count == 0 {
            host.disconnect_vectors();
        } else if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 {
            let mut eventfds = eventfds.into_iter();
            for vector in start..start.saturating_add(count).min(pci::VECTORS.into()) {
                host.connect_vector(vector.into(), eventfds.next());
            }
        }
        Ok(())
    }
}

fn region(identity: &Identity, index: u32) -> ServerRegion {
    let size = match index {
        VFIO_PCI_BAR0_REGION_INDEX => pci::BAR0_SIZE,
        VFIO_PCI_BAR2_REGION_INDEX => identity.bar2_size,
        VFIO_PCI_CONFIG_REGION_INDEX => pci::CONFIG_SIZE as u64,
        _ => 0,
    };
    let flags = if size == 0 {
        0
    } else {
        VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
    };
    ServerRegion {
        region_info: vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            index,
            flags,
            size,
            ..Default::default()
        },
        sparse_areas: Vec::new(),
        mmap_fd: None,
    }
}

fn interrupts(index: u32) -> IrqInfo {
    let (flags, count) = match index {
        VFIO_PCI_MSIX_IRQ_INDEX => (VFIO_IRQ_INFO_EVENTFD, pci::VECTORS.into()),
        _ => (0, 0),
    };
    IrqInfo {
        index,
        flags,
        count,
    }
}

/// Listens on `socket`, and serves the first client until it disconnects.
pub fn serve(firmware: Box<dyn Firmware>, socket: &Path) -> Result<(), vfio_user::Error> {
    let identity = firmware.identity();
    let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| region(identity, index));
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(interrupts);
    let server = Server::new(socket, true, irqs.collect(), regions.collect())?;

    let function = Function {
        firmware,
        host: Host::default(),
        config: Config::new(identity),
        window: Window::default(),
        ticks_fast: false,
    };
    let mut shared = Shared {
        function: Arc::new(Mutex::new(function)),
        timer_started: Arc::default(),
    };
    let timer = shared.clone();
    thread::spawn(move || timer.tick_for_ever());
    server.run(&mut shared)
}
