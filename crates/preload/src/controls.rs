//! The adapter's test controls, by name, for tests that run under the shim. Not for users.
#![expect(unsafe_code, reason = "writes to the test's descriptor")]

use std::ffi::c_int;
use std::time::Duration;
use std::{env, io};

use bnxt_re_sim::{Adapter, Side, Traced};

/// Controls to work before the program sees the adapter, as `name=number,name=number`.
const VARIABLE: &str = "BNXT_RE_TEST_CONTROLS";

pub fn apply_variable(adapter: &Adapter) -> io::Result<()> {
    for setting in env::var(VARIABLE).unwrap_or_default().split_terminator(',') {
        let (name, number) = setting.split_once('=').unwrap_or((setting, "0"));
        apply(adapter, name, number.parse().map_err(io::Error::other)?)?;
    }
    Ok(())
}

/// Reads a gauge, or pulls a lever and gives 0.
pub fn apply(adapter: &Adapter, name: &str, argument: u32) -> io::Result<usize> {
    let controls = adapter.controls();
    match name {
        "malformed" => {
            let violations = adapter.malformed();
            violations.iter().for_each(|violation| eprintln!("{violation}"));
            return Ok(violations.len());
        }
        "mappings" => return controls.live_mappings(),
        "objects" => return Ok(controls.live_objects()),
        "pacing_alarms" => return Ok(controls.pacing_alarms() as usize),
        "commands_in_flight" => return Ok(controls.commands_in_flight()),
        "chip_number" => controls.set_chip_number(argument as u16),
        "fail_during_reset" => controls.fail_during_next_reset(),
        "inline_limit" => controls.limit_inline_data(argument),
        "no_op_cqe" => controls.inject_no_op_cqe(argument, Side::Send),
        "omit_msn_bit" => controls.withhold_msn_bit(),
        "slow_command" => controls.slow_next_command(Duration::from_millis(argument.into())),
        "driver_abi" => controls.set_driver_abi(argument),
        "fail_qp" => controls.fail_qp(argument),
        "fail_srq_of" => controls.fail_srq_of(argument),
        "fail_step" if argument == 0 => _ = controls.cancel_failure(),
        "fail_step" => controls.fail_nth_call(argument.into(), libc::ENOMEM),
        "fill_fifo" => controls.set_fifo_occupancy(argument)?,
        "link_local_gid" => controls.keep_only_link_local_gid(),
        "lose_packet" => controls.drop_nth_packet(argument.into()),
        "next_qp" => controls.set_next_qp_number(argument),
        "omit_cut_off" => controls.withhold_cut_off_cqes(argument != 0),
        "omit_terminal" => controls.withhold_terminal_cqes(argument != 0),
        "port_up" => controls.set_port_up(argument != 0),
        "refuse_open" => controls.refuse_open(Some(argument as c_int)),
        "remove_device" => controls.remove_device(),
        "trace" => {
            controls.observe(move |traced| write_line(argument as c_int, &describe(&traced)))
        }
        _ => return Err(io::Error::other(format!("there is no test control {name}"))),
    }
    Ok(0)
}

fn write_line(fd: c_int, line: &str) {
    let line = format!("{line}\n");
    // SAFETY: the bytes are the string's.
    unsafe { libc::write(fd, line.as_ptr().cast(), line.len()) };
}

/// The kind of record, whom it concerns, and its bytes in hexadecimal.
fn describe(traced: &Traced) -> String {
    match traced {
        Traced::Command { number, core, driver } => {
            format!("command {number} {} {}", hex(core), hex(driver))
        }
        Traced::Method { object, method, attributes } => {
            let attributes = attributes.iter().map(|(id, bytes)| format!(" {id}={}", hex(bytes)));
            format!("method {object}.{method}{}", attributes.collect::<String>())
        }
        Traced::Doorbell { offset, value } => format!("doorbell {offset} {value:016x}"),
        Traced::Send { qp, bytes } => format!("send {qp} {}", hex(bytes)),
        Traced::Retransmit { qp, bytes } => format!("retransmit {qp} {}", hex(bytes)),
        Traced::Receive { qp, bytes } => format!("receive {qp} {}", hex(bytes)),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
