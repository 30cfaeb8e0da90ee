//! The classic BPF program that picks a packet's socket. It sees the UDP payload.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET,
    BPF_RSH, BPF_W,
};
use uhca_pages::directory::Block;

/// The code, the jumps if true and if false, and the operand.
type Instruction = (u32, u8, u8, u32);

/// These words end in the destination QP, and in the SRQ of an XRC request.
const LOAD_QPN: Instruction = (BPF_LD | BPF_W | BPF_ABS, 0, 0, 4);
const LOAD_SRQN: Instruction = (BPF_LD | BPF_W | BPF_ABS, 0, 0, 12);

/// Each block has the index of its socket. Socket 0 gets the rest.
#[derive(Default)]
pub struct Steering {
    /// The blocks of endpoints, with their QPs and SRQs.
    pub blocks: Vec<(Block, u32)>,
    /// The blocks of XRC domains. They get the requests whose SRQ is nobody's, to refuse them.
    pub domains: Vec<(Block, u32)>,
}

impl Steering {
    pub fn compile(&self) -> Vec<Instruction> {
        let at_least = |opcode, yes, no| (BPF_JMP | BPF_JGE | BPF_K, yes, no, opcode);
        // XRC has the opcodes from 0xa0 to 0xbf, of which 0xad to 0xb2 are responses.
        let mut program = vec![
            (BPF_LD | BPF_B | BPF_ABS, 0, 0, 0),
            at_least(0xa0, 0, 5),
            at_least(0xc0, 4, 0),
            at_least(0xad, 0, 1),
            at_least(0xb3, 0, 2),
            LOAD_SRQN,
            (BPF_JMP | BPF_JA, 0, 0, 1),
            LOAD_QPN,
        ];
        program.extend(look_up(&self.blocks));
        program.push(LOAD_QPN);
        program.extend(look_up(&self.domains));
        program.push((BPF_RET | BPF_K, 0, 0, 0));
        program
    }
}

/// Returns the socket for the number that has been loaded, or goes on if it has none.
fn look_up(blocks: &[(Block, u32)]) -> impl Iterator<Item = Instruction> {
    let to_block = [
        (BPF_ALU | BPF_AND | BPF_K, 0, 0, 0xff_ffff),
        (BPF_ALU | BPF_RSH | BPF_K, 0, 0, Block::LEN.ilog2()),
    ];
    let cases = blocks.iter().flat_map(|&(block, socket)| {
        [(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, block.0.into()), (BPF_RET | BPF_K, 0, 0, socket)]
    });
    to_block.into_iter().chain(cases)
}
