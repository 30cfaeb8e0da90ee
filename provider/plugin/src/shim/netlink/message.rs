//! Netlink messages and their attributes.

use nix::errno::Errno;
use uhca_ipc::client::Error;
use uhca_verbs::RDMA_NL_NLDEV;

const HEADER_LEN: usize = 16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const ERROR: u16 = libc::NLMSG_ERROR as u16;
const REQUEST: u16 = libc::NLM_F_REQUEST as u16;
const ACK: u16 = libc::NLM_F_ACK as u16;
const MULTI: u16 = libc::NLM_F_MULTI as u16;
const DUMP: u16 = libc::NLM_F_DUMP as u16;
/// An acknowledgement has only the header of its request, and then attributes.
const CAPPED: u16 = 0x100;
const ACK_TLVS: u16 = 0x200;
const NLMSGERR_ATTR_MSG: u32 = 1;

// These are missing from the headers of older kernels.
pub const ATTR_PRIVILEGED_QKEY_MODE: u32 = 96;
pub const ATTR_EVENT_TYPE: u32 = 102;
pub const ATTR_MONITOR_MODE: u32 = 103;
pub const CMD_MONITOR: u32 = 28;

/// An error number, and the reason that an extended acknowledgement gives for it.
#[derive(Debug)]
pub struct Refusal(pub Errno, pub Option<String>);

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self(errno, None)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(Errno::from_raw(error.errno()), Some(error.to_string()))
    }
}

/// One whole message.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a>(pub &'a [u8]);

/// The messages in a datagram, up to the first that is malformed.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let message = bytes.get(..len).filter(|_| len >= HEADER_LEN)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(Message(message))
    })
}

/// Addresses a message to the socket with this port id.
pub fn set_port(message: &mut [u8], port: u32) {
    message[12..HEADER_LEN].copy_from_slice(&port.to_ne_bytes());
}

/// A message that nobody has asked for.
pub fn notification(command: u32, attributes: &Attributes) -> Vec<u8> {
    Message(&[0; HEADER_LEN]).reply((RDMA_NL_NLDEV << 10 | command) as u16, 0, &attributes.0)
}

impl<'a> Message<'a> {
    fn kind(self) -> u16 {
        u16::from_ne_bytes([self.0[4], self.0[5]])
    }

    fn flags(self) -> u16 {
        u16::from_ne_bytes([self.0[6], self.0[7]])
    }

    /// The command, if the message is one of the kernel's device interface.
    pub fn command(self) -> Option<u32> {
        let kind = u32::from(self.kind());
        (kind >> 10 == RDMA_NL_NLDEV).then_some(kind & 0x3ff)
    }

    pub fn is_request(self) -> bool {
        self.flags() & REQUEST != 0
    }

    pub fn is_dump(self) -> bool {
        self.flags() & DUMP != 0
    }

    pub fn is_done(self) -> bool {
        self.kind() == DONE
    }

    /// The attributes, up to the first that is malformed.
    pub fn attributes(self) -> impl Iterator<Item = (u32, &'a [u8])> {
        let mut rest = &self.0[HEADER_LEN..];
        std::iter::from_fn(move || {
            let &[a, b, c, d] = rest.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..len)?;
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]).into(), value))
        })
    }

    fn attribute(self, wanted: u32) -> Option<&'a [u8]> {
        self.attributes().find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
    }

    pub fn u32(self, kind: u32) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.attribute(kind)?.first_chunk()?))
    }

    pub fn text(self, kind: u32) -> Option<&'a str> {
        str::from_utf8(self.attribute(kind)?.split(|&byte| byte == 0).next()?).ok()
    }

    /// The whole answer to this request: a message for each of `parts`, and what must end them.
    pub fn answer(self, parts: Result<Vec<Attributes>, Refusal>) -> Vec<Vec<u8>> {
        let parts = match parts {
            Ok(parts) => parts,
            Err(refusal) => return vec![self.acknowledge(Some(refusal))],
        };
        let flags = if self.is_dump() { MULTI } else { 0 };
        let mut replies: Vec<_> =
            parts.iter().map(|part| self.reply(self.kind(), flags, &part.0)).collect();
        if self.is_dump() {
            replies.push(self.reply(DONE, MULTI, &[0; 4]));
        } else if self.flags() & ACK != 0 {
            replies.push(self.acknowledge(None));
        }
        replies
    }

    fn acknowledge(self, refusal: Option<Refusal>) -> Vec<u8> {
        let error = refusal.as_ref().map_or(0, |it| -(it.0 as i32));
        let mut payload = [&error.to_ne_bytes(), &self.0[..HEADER_LEN]].concat();
        let Some(reason) = refusal.and_then(|it| it.1) else {
            return self.reply(ERROR, CAPPED, &payload);
        };
        payload.extend(Attributes::default().text(NLMSGERR_ATTR_MSG, &reason).0);
        self.reply(ERROR, CAPPED | ACK_TLVS, &payload)
    }

    /// A message with this one's sequence number and port.
    fn reply(self, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let len = ((HEADER_LEN + payload.len()) as u32).to_ne_bytes();
        [&len[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &self.0[8..HEADER_LEN], payload]
            .concat()
    }
}

/// Attributes, as they stand in a message or in another attribute.
#[derive(Debug, Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(mut self, kind: u32, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend((kind as u16).to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn u8(self, kind: u32, value: u8) -> Self {
        self.bytes(kind, &[value])
    }

    pub fn u32(self, kind: u32, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn u64(self, kind: u32, value: u64) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn optional_u32(self, kind: u32, value: Option<u32>) -> Self {
        value.into_iter().fold(self, |all, value| all.u32(kind, value))
    }

    pub fn text(self, kind: u32, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), b"\0"].concat())
    }

    pub fn and(mut self, more: &Self) -> Self {
        self.0.extend(&more.0);
        self
    }

    /// Nests each of `entries` in an attribute `entry`, and those in one attribute `table`.
    pub fn table(self, table: u32, entry: u32, entries: impl IntoIterator<Item = Self>) -> Self {
        let nested = entries.into_iter().fold(Self::default(), |all, it| all.bytes(entry, &it.0));
        self.bytes(table, &nested.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(flags: u16, attributes: Attributes) -> Vec<u8> {
        Message(&[7; HEADER_LEN]).reply(0x1401, REQUEST | flags, &attributes.0)
    }

    #[test]
    fn attributes_are_found_and_a_cut_message_is_none() {
        let bytes = request(0, Attributes::default().text(2, "rxe0").u8(4, 1).u32(1, 9));
        let message = messages(&bytes).next().unwrap();
        assert_eq!((message.command(), message.text(2)), (Some(1), Some("rxe0")));
        assert_eq!((message.u32(1), message.u32(4), message.u32(3)), (Some(9), None, None));
        assert!((0..bytes.len()).all(|len| messages(&bytes[..len]).next().is_none()));
    }

    #[test]
    fn an_answer_ends_as_the_kernels_does() {
        let kinds = |flags, parts| -> Vec<_> {
            let replies = Message(&request(flags, Attributes::default())).answer(parts);
            replies.iter().map(|reply| Message(reply).kind()).collect()
        };
        let one = || Ok(vec![Attributes::default()]);
        assert_eq!(kinds(0, one()), [0x1401]);
        assert_eq!(kinds(ACK, one()), [0x1401, ERROR]);
        assert_eq!(kinds(ACK | DUMP, one()), [0x1401, DONE]);
        assert_eq!(kinds(DUMP, Err(Errno::EINVAL.into())), [ERROR]);
    }
}
