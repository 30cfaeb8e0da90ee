//! Big-endian bit fields.

/// A field of up to 64 bits within eight bytes. Bits count from the top of byte 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Field {
    start: usize,
    width: usize,
}

impl Field {
    pub const fn new(start: usize, width: usize) -> Self {
        assert!(width > 0 && start % 8 + width <= 64);
        Self { start, width }
    }

    /// The largest value.
    pub const fn max(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    /// The bytes that it touches, and how many bits of the last lie behind it.
    const fn span(self) -> (std::ops::Range<usize>, usize) {
        let end = self.start + self.width;
        (self.start / 8..end.div_ceil(8), end.next_multiple_of(8) - end)
    }

    /// Panics if `bytes` ends before the field does, as does [`Self::set`].
    #[inline]
    pub fn get(self, bytes: &[u8]) -> u64 {
        let (span, shift) = self.span();
        word(&bytes[span]) >> shift & self.max()
    }

    /// Drops the bits of `value` that do not fit.
    #[inline]
    pub fn set(self, bytes: &mut [u8], value: impl Into<u64>) {
        let (span, shift) = self.span();
        let bytes = &mut bytes[span];
        let new = word(bytes) & !(self.max() << shift) | (value.into() & self.max()) << shift;
        bytes.copy_from_slice(&new.to_be_bytes()[8 - bytes.len()..]);
    }
}

#[inline]
fn word(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// A module of [`Field`]s, each given by its first bit and its width.
macro_rules! fields {
    ($(#[$doc:meta])* $module:ident { $($name:ident = $start:literal, $width:literal;)* }) => {
        $(#[$doc])*
        pub mod $module {
            use $crate::mad::Field;
            $(pub const $name: Field = Field::new($start, $width);)*
            /// Every field, with its name.
            pub const ALL: &[(&str, Field)] = &[$((stringify!($name), $name),)*];
        }
    };
}
pub(super) use fields;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_changes_only_its_own_bits() {
        let mut bytes = [0xff; 9];
        Field::new(5, 6).set(&mut bytes, 0b1_010_010u8);
        assert_eq!(bytes[..3], [0b1111_1010, 0b0101_1111, 0xff]);
        assert_eq!(Field::new(5, 6).get(&bytes), 0b010_010);
        Field::new(8, 64).set(&mut bytes, 0x0102_0304_0506_0708u64);
        assert_eq!(bytes, [0b1111_1010, 1, 2, 3, 4, 5, 6, 7, 8]);
    }
}
