//! Decodes the x86-64 instruction that a doorbell write compiles to: a 64-bit `mov` to memory.
#![expect(unsafe_code, reason = "reads the instruction that has faulted")]

const REX_W: u8 = 0x48;
/// Extends the number of the source register.
const REX_R: u8 = 0x04;
const MOV_TO_MEMORY: u8 = 0x89;
/// In place of a base register: a scale-index-base byte follows.
const SIB_FOLLOWS: u8 = 4;
/// In place of a base register, when the mode has no displacement: a 32-bit one follows.
const NO_BASE: u8 = 5;

/// The signal context's index of each register, in the order of their numbers.
const REGISTERS: [libc::c_int; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

#[derive(Debug, PartialEq, Eq)]
struct Store {
    /// The index in the signal context of the register that is stored.
    source: usize,
    /// The instruction's length.
    length: usize,
}

/// Steps over the instruction that has faulted, if it is such a store, and gives its value.
///
/// # Safety
/// `context` must be what the kernel has passed to a `SIGSEGV` handler, for a data access.
pub unsafe fn step_over(context: &mut libc::ucontext_t) -> Option<u64> {
    let registers = &mut context.uc_mcontext.gregs;
    let instruction = registers[libc::REG_RIP as usize] as *const u8;
    // SAFETY: the processor has just fetched these bytes.
    let store = decode(|index| unsafe { instruction.add(index).read() })?;
    registers[libc::REG_RIP as usize] += store.length as i64;
    Some(registers[store.source] as u64)
}

/// `byte` gives the instruction's bytes, and is asked for none beyond its end.
fn decode(byte: impl Fn(usize) -> u8) -> Option<Store> {
    let prefix = byte(0);
    if prefix & !0b111 != REX_W || byte(1) != MOV_TO_MEMORY {
        return None;
    }
    let operands = byte(2);
    let (mode, register, base) = (operands >> 6, operands >> 3 & 0b111, operands & 0b111);
    let (fixed, base) = if base == SIB_FOLLOWS { (4, byte(3) & 0b111) } else { (3, base) };
    let displacement = match (mode, base) {
        (0, NO_BASE) | (2, _) => 4,
        (0, _) => 0,
        (1, _) => 1,
        _ => return None,
    };
    let number = register | (prefix & REX_R) << 1;
    Some(Store { source: REGISTERS[usize::from(number)] as usize, length: fixed + displacement })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_addressing_mode_gives_its_register_and_length() {
        let cases: [(&[u8], _); 6] = [
            (&[0x48, 0x89, 0x02], libc::REG_RAX),       // mov %rax,(%rdx)
            (&[0x4d, 0x89, 0x2c, 0x24], libc::REG_R13), // mov %r13,(%r12)
            (&[0x49, 0x89, 0x75, 0x00], libc::REG_RSI), // mov %rsi,0(%r13)
            (&[0x48, 0x89, 0x4c, 0xd0, 0x08], libc::REG_RCX), // mov %rcx,8(%rax,%rdx,8)
            (&[0x4c, 0x89, 0x87, 0, 1, 0, 0], libc::REG_R8), // mov %r8,256(%rdi)
            (&[0x48, 0x89, 0x1c, 0xc5, 0, 0, 0, 0], libc::REG_RBX), // mov %rbx,(,%rax,8)
        ];
        for (bytes, source) in cases {
            let expected = Store { source: source as usize, length: bytes.len() };
            assert_eq!(decode(|index| bytes[index]), Some(expected));
        }
    }

    #[test]
    fn a_narrower_store_or_a_load_is_no_doorbell() {
        for bytes in [&[0x89, 0x02][..], &[0x41, 0x89, 0x00], &[0x48, 0x8b, 0x02]] {
            assert_eq!(decode(|index| bytes[index]), None);
        }
    }
}
