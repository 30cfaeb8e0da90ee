//! Whether a loaded object defines a symbol, by its own hash table. Unlike `dlsym` this needs no
//! handle, whose opening could run the object's constructors, and it does not look at the objects
//! that this one needs.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use libc::Elf64_Sym;

/// The tables of a loaded object.
pub struct Tables {
    pub symbols: *const Elf64_Sym,
    pub strings: *const c_char,
    pub gnu_hash: Option<*const u32>,
    pub hash: Option<*const u32>,
}

impl Tables {
    /// # Safety
    /// The object must stay loaded during the call.
    pub unsafe fn define(&self, name: &CStr) -> bool {
        // SAFETY: the dynamic linker looks symbols up in these very tables, in the same way.
        unsafe {
            let is_it = |index: u32| {
                let symbol = &*self.symbols.add(index as usize);
                symbol.st_shndx != 0
                    && CStr::from_ptr(self.strings.add(symbol.st_name as usize)) == name
            };
            let Some(table) = self.gnu_hash else {
                // The second word of the older table is the number of symbols.
                return self.hash.is_some_and(|table| (0..table.add(1).read()).any(is_it));
            };
            let [bucket_count, first_index, bloom_words, _] = table.cast::<[u32; 4]>().read();
            let hash = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add((*byte).into());
            let Some(bucket) = name.to_bytes().iter().fold(5381, hash).checked_rem(bucket_count)
            else {
                return false;
            };
            let buckets = table.add(4 + 2 * bloom_words as usize);
            let chains = buckets.add(bucket_count as usize);
            let mut index = buckets.add(bucket as usize).read();
            while index != 0 && index >= first_index {
                if is_it(index) {
                    return true;
                }
                let is_last = chains.add((index - first_index) as usize).read() & 1 != 0;
                index = if is_last { 0 } else { index + 1 };
            }
            false
        }
    }
}
