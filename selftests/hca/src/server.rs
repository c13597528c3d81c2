// SPDX-License-Identifier: GPL-2.0

//! The vfio-user end: presents one model to one QEMU as a PCI function.
//!
//! Every access arrives on one socket and is finished before the next is read, so requests in the
//! control window are ordered with the driver's commands.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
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
use crate::pci::{self, Config, Identity};

/// The resolution of delays that faults introduce. No command waits for a tick.
const TICK: Duration = Duration::from_millis(50);

struct Function {
    firmware: Box<dyn Firmware>,
    host: Host,
    config: Config,
    window: Window,
}

/// The function, shared between the socket thread and the timer thread.
#[derive(Clone)]
struct Shared(Arc<Mutex<Function>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Function> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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
        } = &mut *self.lock();
        match (region, data.try_into()) {
            (VFIO_PCI_BAR0_REGION_INDEX, Ok(word)) => firmware.write(host, offset, word),
            (VFIO_PCI_CONFIG_REGION_INDEX, _) => {
                config.write(offset, data);
                window.write(firmware.as_mut(), host, offset, data);
            }
            // The rest are doorbells of the data path.
            _ => {}
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        _flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROM comes without a file, and no driver points the adapter at it.
        file.map_or(Ok(()), |file| {
            self.lock().host.map(address, size, file, offset)
        })
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            self.lock().host.unmap_all();
        } else {
            self.lock().host.unmap(address, size);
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

    let mut shared = Shared(Arc::new(Mutex::new(Function {
        firmware,
        host: Host::default(),
        config: Config::new(identity),
        window: Window::default(),
    })));
    let timer = shared.clone();
    thread::spawn(move || loop {
        thread::sleep(TICK);
        let Function { firmware, host, .. } = &mut *timer.lock();
        firmware.tick(host, Instant::now());
    });
    server.run(&mut shared)
}
