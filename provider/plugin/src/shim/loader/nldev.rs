//! The few messages of the kernel's RDMA netlink family that libibverbs uses.

use uhca_verbs::*;

const HEADER_LEN: usize = 16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const ERROR: u16 = libc::NLMSG_ERROR as u16;
const MULTI: u16 = libc::NLM_F_MULTI as u16;
const DUMP: u16 = libc::NLM_F_DUMP as u16;

/// A device, as the replies describe it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceDescription {
    /// None for a kernel device that only sysfs shows.
    pub index: Option<u32>,
    pub name: String,
    pub guid: u64,
    pub ports: u32,
    pub node_type: u8,
    /// Its name in /dev/infiniband.
    pub node: String,
    /// The node's major and minor number. Zeros match any.
    pub number: (u32, u32),
    pub abi: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Devices,
    /// The verbs node of the device with this index.
    Node(Option<u32>),
    System,
    Other,
}

/// One whole message.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a>(&'a [u8]);

/// The messages in a datagram, up to the first that is malformed.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let message = bytes.get(..len).filter(|_| len >= HEADER_LEN)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(Message(message))
    })
}

const fn nldev(command: u32) -> u16 {
    (RDMA_NL_NLDEV << 10 | command) as u16
}

impl<'a> Message<'a> {
    fn kind(self) -> u16 {
        u16::from_ne_bytes([self.0[4], self.0[5]])
    }

    fn attribute(self, wanted: u32) -> Option<&'a [u8]> {
        let mut rest = &self.0[HEADER_LEN..];
        loop {
            let &[a, b, c, d] = rest.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..len)?;
            if u32::from(u16::from_ne_bytes([c, d])) == wanted {
                return Some(value);
            }
            rest = rest.get(len.next_multiple_of(4)..)?;
        }
    }

    pub fn question(self) -> Question {
        let is_dump = u16::from_ne_bytes([self.0[6], self.0[7]]) & DUMP != 0;
        let is_verbs = self.attribute(RDMA_NLDEV_ATTR_CHARDEV_TYPE) == Some(b"uverbs\0");
        match self.kind() {
            kind if kind == nldev(RDMA_NLDEV_CMD_GET) && is_dump => Question::Devices,
            kind if kind == nldev(RDMA_NLDEV_CMD_GET_CHARDEV) && is_verbs => {
                let index = self.attribute(RDMA_NLDEV_ATTR_DEV_INDEX);
                Question::Node(
                    index.and_then(|bytes| bytes.try_into().ok()).map(u32::from_ne_bytes),
                )
            }
            kind if kind == nldev(RDMA_NLDEV_CMD_SYS_GET) => Question::System,
            _ => Question::Other,
        }
    }

    pub fn is_done(self) -> bool {
        self.kind() == DONE
    }

    pub fn is_error(self) -> bool {
        self.kind() == ERROR
    }

    pub fn device_name(self) -> Option<&'a [u8]> {
        self.attribute(RDMA_NLDEV_ATTR_DEV_NAME)?.strip_suffix(b"\0")
    }

    /// The reply to [`Question::Devices`]: the kernel's messages, then one for each of `devices`.
    pub fn reply_devices(self, kernel: &[u8], devices: &[DeviceDescription]) -> Vec<u8> {
        let mut reply = kernel.to_vec();
        for device in devices {
            let attributes = attributes(&[
                (RDMA_NLDEV_ATTR_DEV_INDEX, &device.index.unwrap_or(u32::MAX).to_ne_bytes()),
                (RDMA_NLDEV_ATTR_DEV_NAME, &c_string(&device.name)),
                (RDMA_NLDEV_ATTR_PORT_INDEX, &device.ports.to_ne_bytes()),
                (RDMA_NLDEV_ATTR_NODE_GUID, &device.guid.to_ne_bytes()),
                (RDMA_NLDEV_ATTR_DEV_NODE_TYPE, &[device.node_type]),
            ]);
            reply.extend(self.reply(self.kind(), MULTI, &attributes));
        }
        reply.extend(self.reply(DONE, MULTI, &[0; 4]));
        reply
    }

    pub fn reply_node(self, device: &DeviceDescription) -> Vec<u8> {
        let number = libc::makedev(device.number.0, device.number.1);
        let attributes = attributes(&[
            (RDMA_NLDEV_ATTR_CHARDEV, &number.to_ne_bytes()),
            (RDMA_NLDEV_ATTR_CHARDEV_ABI, &device.abi.to_ne_bytes()),
            (RDMA_NLDEV_ATTR_CHARDEV_NAME, &c_string(&device.node)),
        ]);
        self.reply(self.kind(), 0, &attributes)
    }

    /// The reply to [`Question::System`] that says registered memory survives a fork.
    pub fn reply_fork_safe(self) -> Vec<u8> {
        self.reply(self.kind(), 0, &attributes(&[(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, &[1])]))
    }

    pub fn reply_unsupported(self) -> Vec<u8> {
        self.reply(ERROR, 0, &[&(-libc::EOPNOTSUPP).to_ne_bytes(), &self.0[..HEADER_LEN]].concat())
    }

    /// Appends this message to a datagram.
    pub fn append_to(self, datagram: &mut Vec<u8>) {
        datagram.extend(self.0);
        datagram.resize(datagram.len().next_multiple_of(4), 0);
    }

    /// A message with this one's sequence number and port.
    fn reply(self, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let len = ((HEADER_LEN + payload.len()) as u32).to_ne_bytes();
        [&len[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &self.0[8..HEADER_LEN], payload]
            .concat()
    }
}

fn attributes(list: &[(u32, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(kind, value) in list {
        bytes.extend((4 + value.len() as u16).to_ne_bytes());
        bytes.extend((kind as u16).to_ne_bytes());
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

fn c_string(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(command: u32, flags: u16, list: &[(u32, &[u8])]) -> Vec<u8> {
        Message(&[7; HEADER_LEN]).reply(nldev(command), flags, &attributes(list))
    }

    #[test]
    fn only_the_questions_of_libibverbs_are_taken() {
        let node = |kind: &[u8]| {
            let index = (RDMA_NLDEV_ATTR_DEV_INDEX, &9u32.to_ne_bytes()[..]);
            request(RDMA_NLDEV_CMD_GET_CHARDEV, 0, &[(RDMA_NLDEV_ATTR_CHARDEV_TYPE, kind), index])
        };
        for (bytes, question) in [
            (request(RDMA_NLDEV_CMD_GET, DUMP, &[]), Question::Devices),
            (request(RDMA_NLDEV_CMD_GET, 0, &[]), Question::Other),
            (node(b"uverbs\0"), Question::Node(Some(9))),
            (node(b"rdma_cm\0"), Question::Other),
        ] {
            assert_eq!(messages(&bytes).next().unwrap().question(), question);
            assert!((0..bytes.len()).all(|len| messages(&bytes[..len]).next().is_none()));
        }
    }

    #[test]
    fn our_devices_follow_the_kernels() {
        let kernel = request(RDMA_NLDEV_CMD_GET, MULTI, &[(RDMA_NLDEV_ATTR_DEV_NAME, b"siw0\0")]);
        let ours = DeviceDescription {
            index: Some(1),
            name: "uhca0".into(),
            guid: 1,
            ports: 1,
            node_type: 1,
            node: "uhca0".into(),
            number: (0, 0),
            abi: 1,
        };
        let reply =
            Message(&request(RDMA_NLDEV_CMD_GET, DUMP, &[])).reply_devices(&kernel, &[ours]);
        let names: Vec<_> = messages(&reply).map(Message::device_name).collect();
        assert_eq!(names, [Some(&b"siw0"[..]), Some(b"uhca0"), None]);
        assert!(messages(&reply).last().unwrap().is_done());
    }
}
