//! Pieces of input that several targets take.

use arbitrary::{Arbitrary, Result, Unstructured};
use bnxt_re_sim::Profile;

pub struct AnyProfile(pub Profile);

impl Arbitrary<'_> for AnyProfile {
    fn arbitrary(input: &mut Unstructured) -> Result<Self> {
        input.choose(Profile::ALL).copied().map(Self)
    }
}

/// A profile for [`Driver`](bnxt_re_sim::testing::driver::Driver), which speaks only Linux's ABI.
pub struct LinuxProfile(pub Profile);

impl Arbitrary<'_> for LinuxProfile {
    fn arbitrary(input: &mut Unstructured) -> Result<Self> {
        let of_linux = Profile::ALL.iter().filter(|it| !it.name().contains("vendor"));
        input.choose(&of_linux.copied().collect::<Vec<_>>()).copied().map(Self)
    }
}

/// Bits to flip in something well-formed. That gets past checks which random bytes would not.
#[derive(Arbitrary)]
pub struct Damage(Vec<(u8, u8)>);

impl Damage {
    pub fn apply(&self, bytes: &mut [u8]) {
        for &(offset, bits) in &self.0 {
            if let Some(offset) = usize::from(offset).checked_rem(bytes.len()) {
                bytes[offset] ^= bits;
            }
        }
    }
}

/// A number that is mostly small, as handles, indices and good sizes are.
#[derive(Arbitrary, Clone, Copy)]
pub enum Number {
    Zero,
    Tiny(u8),
    Byte(u8),
    Any(u32),
}

impl Number {
    pub fn get(self) -> u32 {
        match self {
            Self::Zero => 0,
            Self::Tiny(number) => u32::from(number % 8),
            Self::Byte(number) => number.into(),
            Self::Any(number) => number,
        }
    }
}
