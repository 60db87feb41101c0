//! The cgroup device filter: a BPF program that denies the guarded majors, but for the listed minors.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use rackem_proto::node::GuardedDevices;

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Filters on the cgroups above and below then apply as well, so a child cgroup cannot loosen this one.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;

const LOAD_U32: u8 = 0x61;
const AND: u8 = 0x54;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// Registers. The context is three u32s: the access and device type, the major, and the minor.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const TYPE: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;

#[repr(C)]
#[derive(Debug, Clone, Copy)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

fn instruction(opcode: u8, destination: u8, source: u8, offset: usize, immediate: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { destination | source << 4 } else { destination << 4 | source };
    Instruction { opcode, registers, offset: offset as i16, immediate }
}

fn program(guarded: &[GuardedDevices]) -> Vec<Instruction> {
    let answer = |allowed: bool| [instruction(SET, RESULT, 0, 0, allowed.into()), instruction(EXIT, 0, 0, 0, 0)];
    let mut code = vec![
        instruction(LOAD_U32, TYPE, CONTEXT, 0, 0),
        instruction(AND, TYPE, 0, 0, 0xffff),
        instruction(LOAD_U32, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_U32, MINOR, CONTEXT, 8, 0),
        instruction(SKIP_IF_EQUAL, TYPE, 0, 2, CHARACTER_DEVICE),
    ];
    code.extend(answer(true));
    for GuardedDevices { major, allowed_minors } in guarded {
        code.push(instruction(SKIP_UNLESS_EQUAL, MAJOR, 0, allowed_minors.len() * 3 + 2, *major as i32));
        for minor in allowed_minors {
            code.push(instruction(SKIP_UNLESS_EQUAL, MINOR, 0, 2, *minor as i32));
            code.extend(answer(true));
        }
        code.extend(answer(false));
    }
    code.extend(answer(true));
    code
}

/// The leading fields of the kernel's `bpf_attr` for each command; it takes the rest as zero.
#[repr(C)]
struct Load {
    program_type: u32,
    count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct Attach {
    target: u32,
    program: u32,
    attach_type: u32,
    flags: u32,
}

fn checked(result: libc::c_long) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Has the kernel verify the program. It is gone with the descriptor, unless it has been attached.
#[expect(unsafe_code, reason = "no well-kept crate makes the bpf system call without a link")]
pub fn load(guarded: &[GuardedDevices]) -> io::Result<OwnedFd> {
    let code = program(guarded);
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        count: code.len() as u32,
        instructions: code.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: `load` and all that it points to outlive the call, which returns a descriptor that nothing else owns.
    Ok(unsafe {
        OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()))?)
    })
}

/// Attaches by `PROG_ATTACH`, which lasts as long as the cgroup. A BPF link would vanish with this
/// process and leave every channel open.
#[expect(unsafe_code, reason = "no well-kept crate makes the bpf system call without a link")]
pub fn attach(cgroup: &Path, guarded: &[GuardedDevices]) -> io::Result<()> {
    let (cgroup, program) = (File::open(cgroup)?, load(guarded)?);
    let attach = Attach {
        target: cgroup.as_raw_fd() as u32,
        program: program.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: `attach` outlives the call and holds no pointer.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const attach, size_of::<Attach>()) }).map(drop)
}
