//! The commands that libibverbs sends to the kernel by itself: GID queries, and the creation of
//! completion channels and of an imported context's `async_fd`.

#![allow(unsafe_code)]

use std::os::fd::RawFd;

use nix::errno::Errno;
use uhca_control::failure::Call;
use uhca_verbs::*;

use crate::verbs::context::Context;
use crate::verbs::{channel, failing, query};

/// Carries out a command for the context behind `fd`.
///
/// # Safety
/// `header` must be followed by its attributes, and each output attribute point at its length of
/// writable memory.
pub unsafe fn serve(fd: RawFd, header: *mut ib_uverbs_ioctl_hdr) -> Result<(), Errno> {
    // While it makes a context, libibverbs tries whether ioctls work. This error says they do.
    let context = Context::with_cmd_fd(fd).ok_or(Errno::ENOSPC)?;
    context.check_present()?;
    // SAFETY: the caller promises that `header` is followed by its attributes.
    let (object, method, mut command) = unsafe {
        let attrs =
            std::slice::from_raw_parts_mut(header.add(1).cast(), (*header).num_attrs.into());
        ((*header).object_id, (*header).method_id, Command(attrs))
    };
    match (object.into(), method.into()) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => invoke_write(&context, &mut command),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => gid_entry(&context, &mut command),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => gid_table(&context, &mut command),
        // The context has got its `async_fd` when it was made.
        (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
            let (attr, _) = command.attr(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)?;
            attr.__bindgen_anon_1.data = context.async_fd() as u64;
            Ok(())
        }
        _ => Err(Errno::EOPNOTSUPP),
    }
}

fn invoke_write(context: &Context, command: &mut Command) -> Result<(), Errno> {
    if command.input(UVERBS_ATTR_WRITE_CMD)? != IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL.into() {
        return Err(Errno::EOPNOTSUPP);
    }
    failing::check_on(&context.device.name, Call::CreateCompChannel)?;
    let out = command.output(UVERBS_ATTR_CORE_OUT)?;
    out.put(0, out.len, &channel::create(context.current())?);
    Ok(())
}

fn gid_entry(context: &Context, command: &mut Command) -> Result<(), Errno> {
    failing::check_on(&context.device.name, Call::QueryGid)?;
    command.refuse_flags(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)?;
    let port = command.input(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?;
    let index = command.input(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
    let entry = query::gid_entry(context, port, index)?;
    let out = command.output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY)?;
    out.put(0, out.len, &entry);
    Ok(())
}

fn gid_table(context: &Context, command: &mut Command) -> Result<(), Errno> {
    failing::check_on(&context.device.name, Call::QueryGidTable)?;
    command.refuse_flags(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)?;
    let size = command.input(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
    let entries = query::gid_table(context)?;
    let out = command.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES)?;
    if out.len.checked_div(size).unwrap_or(0) < entries.len().max(1) {
        log::warn!("ibv_query_gid_table: no room for {} entries", entries.len());
        return Err(Errno::EINVAL);
    }
    for (index, entry) in entries.iter().enumerate() {
        out.put(index * size, size, entry);
    }
    let out = command.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)?;
    out.put(0, out.len, &(entries.len() as u64));
    Ok(())
}

/// The attributes of a command, as [`serve`] was promised them.
struct Command<'a>(&'a mut [ib_uverbs_attr]);

impl Command<'_> {
    fn attr(&mut self, id: u32) -> Result<(&mut ib_uverbs_attr, u64), Errno> {
        let attr = self.0.iter_mut().find(|attr| u32::from(attr.attr_id) == id);
        let attr = attr.ok_or(Errno::EINVAL)?;
        // SAFETY: both members of the union are 64-bit integers.
        let data = unsafe { attr.__bindgen_anon_1.data };
        Ok((attr, data))
    }

    /// An integer, which travels in the attribute itself.
    fn input(&mut self, id: u32) -> Result<u64, Errno> {
        let (attr, data) = self.attr(id)?;
        let [a, b, c, d, ..] = data.to_ne_bytes();
        Ok(if attr.len == 4 { u32::from_ne_bytes([a, b, c, d]).into() } else { data })
    }

    fn refuse_flags(&mut self, id: u32) -> Result<(), Errno> {
        if self.input(id)? != 0 {
            log::warn!("GID queries take no flags");
            return Err(Errno::EINVAL);
        }
        Ok(())
    }

    fn output(&mut self, id: u32) -> Result<Output, Errno> {
        let (attr, data) = self.attr(id)?;
        if data == 0 {
            return Err(Errno::EFAULT);
        }
        attr.flags |= UVERBS_ATTR_F_VALID_OUTPUT as u16;
        Ok(Output { start: data as *mut u8, len: attr.len.into() })
    }
}

/// The caller's buffer for a result.
struct Output {
    start: *mut u8,
    len: usize,
}

impl Output {
    /// Fills `size` bytes at `offset` with `value`, cut short or padded with zeros.
    fn put<T>(&self, offset: usize, size: usize, value: &T) {
        assert!(offset + size <= self.len);
        // SAFETY: the range lies inside the buffer.
        unsafe {
            let place = self.start.add(offset);
            place.write_bytes(0, size);
            place.copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
    }
}
