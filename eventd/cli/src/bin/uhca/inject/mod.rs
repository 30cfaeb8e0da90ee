//! `uhca inject`.

pub mod args;
mod cable;
mod call;
mod child;
mod command_step;
mod connection;
mod counter;
mod cq;
mod fault;
mod gid;
mod ibsim;
mod node_fault;
mod packets;
mod player;
mod qp;
mod script;
mod selector;
mod speed;
mod step;
mod sweep;
mod switch;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use uhca_control::admin::{AdminRequest, Lease};
use uhca_pages::device::PortState;
use uhca_pages::faults::PacketFaults;

use self::args::InjectCommand;
use self::child::Child;
use self::command_step::{CommandStep, Step};
use self::player::{CommandEnded, Player};
use self::step::NO_PACKET_FAULTS;
use crate::daemon::{Daemon, owner_of};
use crate::output;
use crate::owner::Owner;
use crate::selection::Selection;
use crate::words::PortName;

pub fn execute(command: InjectCommand) -> Result<ExitCode> {
    match command {
        InjectCommand::Event { target, event, spurious } => {
            let step = Step::event(&target, &event, spurious)?;
            let (name, _) = step.target().context("no device was named")?;
            let (daemon, owner) = Daemon::with_device(name)?;
            single(daemon, &step)?;
            owner.note_limits(name);
        }
        InjectCommand::Flap { port, count, down, up } => {
            let port = PortName::parse(&port)?;
            let (mut daemon, owner) = Daemon::with_device(&port.device)?;
            ensure!(
                daemon.port(&port)?.state == PortState::ACTIVE,
                "{port} is down, so a flap would give no event; `uhca link show` tells why"
            );
            owner.note_limits(&port.device);
            Player::new(daemon).play(&Step::Flap { port, count, down, up }, None)?;
        }
        InjectCommand::Packets {
            port,
            loss,
            corrupt,
            duplicate,
            reorder,
            delay,
            rate,
            seed,
            clear: _,
        } => {
            let port = PortName::parse(&port)?;
            let [loss, corrupt, duplicate, reorder, delay_micros, rate_kbit] =
                [loss, corrupt, duplicate, reorder, delay, rate].map(Option::unwrap_or_default);
            let faults =
                PacketFaults { loss, duplicate, reorder, delay_micros, seed, corrupt, rate_kbit };
            let mut daemon = Daemon::with_own_device(&port.device, NO_PACKET_FAULTS)?;
            packets::set(&mut daemon, &port, faults, false)?;
        }
        InjectCommand::Fault(fault) => {
            let mut daemon = Daemon::running()?.context("no daemon runs, so nothing can fail")?;
            fault.apply(&mut daemon, false)?;
        }
        InjectCommand::Sweep(args) => return sweep::execute(&args),
        InjectCommand::Script { file, selection, command } => {
            return run_script(&file, &selection, &command);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike a script's, these holds outlast the process.
fn single(mut daemon: Daemon, step: &Step) -> Result<()> {
    check_exists(step, &mut daemon)?;
    let (port, held) = match step {
        Step::Down(port) => (port, true),
        Step::Up(port) => (port, false),
        _ => return Player::new(daemon).play(step, None),
    };
    let before = daemon.port(port)?;
    let active = before.state == PortState::ACTIVE;
    let remedy = "so there would be no event; --spurious sends one regardless";
    ensure!(active == held, "{port} is {} already, {remedy}", if held { "down" } else { "active" });
    ensure!(held || before.held, "{port} is down because of its link, {remedy}");
    daemon.ask(AdminRequest::HoldPort { name: port.device.clone(), port: port.number, held })?;
    if !held {
        let after = daemon.port(port)?;
        ensure!(!after.held, "a running `uhca inject` holds {port} down, {remedy}");
        if after.state != PortState::ACTIVE {
            output::note(format_args!(
                "{port} is released, but gives no event while its link is down or in its hold-down time"
            ));
        }
    }
    Ok(())
}

/// Makes sure that a script's step can be played. `owners` gathers the devices met so far.
fn check<'a>(
    step: &'a Step,
    daemon: &mut Daemon,
    owners: &mut BTreeMap<&'a str, Owner>,
) -> Result<()> {
    let Some((name, _)) = step.target() else { return Ok(()) };
    if !owners.contains_key(name) {
        owners.insert(name, owner_of(name, Some(daemon))?);
    }
    match step {
        Step::Command(CommandStep::Fault(_)) => {
            owners[name].ensure_ours(name, "this fault needs a device of uhca")?
        }
        Step::Packets(..) => owners[name].ensure_ours(name, NO_PACKET_FAULTS)?,
        _ => owners[name].ensure_followed(name)?,
    }
    check_exists(step, daemon)
}

fn run_script(file: &Path, selection: &Selection, command: &[OsString]) -> Result<ExitCode> {
    let steps = script::read(file, CommandStep::read).with_context(|| format!("{file:?}"))?;
    let location = |line| format!("{file:?}: line {line}");
    let mut daemon = if command.is_empty() {
        Daemon::running()?.context(
            "no daemon runs; use `uhca link add` or `uhca link adopt`, or give a command after --",
        )?
    } else {
        crate::environment::take_lease(selection, Lease::Process)?.0
    };
    let mut owners = BTreeMap::new();
    for (line, step) in &steps {
        check(step, &mut daemon, &mut owners).with_context(|| location(line))?;
    }
    owners.iter().for_each(|(name, owner)| owner.note_limits(name));
    let mut player = Player::new(daemon);
    // The command may connect at once, so what the first steps arm must be waiting for it.
    let (first, rest) = steps.split_at(steps.iter().take_while(|(_, step)| step.arms()).count());
    for (line, step) in first {
        player.play(step, None).with_context(|| location(line))?;
    }
    let mut selection = selection.clone();
    selection.fail_later |= steps.iter().any(|(_, step)| step.fails_call());
    let mut child = (!command.is_empty()).then(|| Child::spawn(&selection, command)).transpose()?;
    player.start_clock();
    for (line, step) in rest {
        match player.play(step, child.as_mut()) {
            Ok(()) => continue,
            Err(error) if error.is::<CommandEnded>() => {
                output::note(format_args!("{}: {error}", location(line)));
                break;
            }
            Err(error) => {
                // The command would go on without the faults that it was meant to meet.
                player.release();
                if let Some(child) = child {
                    child.terminate();
                }
                return Err(error.context(location(line)));
            }
        }
    }
    let ending = child.as_mut().map(Child::wait).transpose();
    let has_missed = !player.has_fired() && steps.iter().any(|(_, step)| step.is_fault());
    player.release();
    let ending = ending?;
    ensure!(
        !(has_missed && matches!(ending, Some(child::Ending::Exited(0)))),
        "the command succeeded before any fault had fired, so nothing was tested; let it run longer"
    );
    Ok(ending.map_or(ExitCode::SUCCESS, child::Ending::pass_on))
}

/// Makes sure that what the step names exists.
fn check_exists(step: &Step, daemon: &mut Daemon) -> Result<()> {
    match step.target() {
        Some((device, Some(number))) => {
            _ = daemon.port(&PortName { device: device.into(), number })?
        }
        Some((device, None)) => _ = daemon.describe(device)?,
        None => {}
    }
    Ok(())
}
