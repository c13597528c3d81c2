// SPDX-License-Identifier: GPL-2.0

//! `user-kill`: a process that is killed while it holds everything, and is using it.

use crate::{
    catalog::{Held, CREATES},
    cm::{join, Request},
    cmd::check::contract::PairSetup,
    connection::Connection,
    keys::BoundWindow,
    pair::{Buffer, Pair},
    port::Port,
    protocol::Event,
    trials::{need, send, Outcome, Trials},
};
use nix::sys::signal::{raise, Signal};
use rdmastress_verbs::{c, SendWr};

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    trials.run("a process that is killed while it holds everything", || {
        // What the device does not have is left out. The other cases judge each refusal.
        let _objects: Vec<Held> = CREATES
            .iter()
            .flat_map(|create| (create.run)(port))
            .collect();
        let is_active = port.target.is_active;
        let _windows = [c::IBV_MW_TYPE_1, c::IBV_MW_TYPE_2]
            .map(|mw_type| is_active.then(|| BoundWindow::new(port, mw_type)));
        let _unanswered = is_active.then(|| Request::send(port, c::RDMA_PS_TCP));
        let _group = is_active.then(|| join(port));
        let _connection = connected(port);
        let _traffic = is_active.then(|| traffic(port)).transpose()?;
        send(&Event::Killing);
        Ok(raise(Signal::SIGKILL)?)
    });
    Ok(())
}

fn connected(port: &Port) -> Outcome<Pair<'_>> {
    need(port.target.is_active)?;
    let mut pair = Pair::new(
        port,
        PairSetup {
            unconnected: true,
            ..PairSetup::default()
        },
        0,
    )?;
    pair.connection = Some(Connection::new(port, [&pair.a.qp, &pair.b.qp])?);
    Ok(pair)
}

/// Leaves an event unread, READs and WRITEs under way, and behind them a SEND that has no receive.
fn traffic(port: &Port) -> Outcome<(Pair<'_>, Buffer)> {
    const BYTES: usize = 32 << 10;
    let access = c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_REMOTE_READ;
    let buffer = Buffer::new(port, 2 * BYTES, access)?;
    let pair = Pair::rc(port)?;
    pair.b.cq.arm(false)?;
    pair.send(&buffer, 0)?;
    let remote = |opcode| SendWr {
        rkey: buffer.mr.rkey(),
        remote_addr: buffer.memory.address(BYTES),
        ..buffer.request(opcode, BYTES)
    };
    let mut requests = [c::IBV_WR_RDMA_WRITE, c::IBV_WR_RDMA_READ].repeat(3);
    // On iWARP that would end the connection.
    requests.extend((!port.target.is_iwarp).then_some(c::IBV_WR_SEND));
    let requests: Vec<_> = requests.into_iter().map(remote).collect();
    pair.a
        .qp
        .post_send(&requests)
        .map_err(|refused| refused.errno)?;
    Ok((pair, buffer))
}
