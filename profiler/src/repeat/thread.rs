//! Changing the system call that a stopped thread is about to make.

use libc::user_regs_struct;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::tracee::{Call, Tracee};
use super::verdict::{Argument, Change, Refusal, Stopped, seen};

/// Room for two paths, each of which may have grown.
const ROOM_BYTES: u64 = 4 * libc::PATH_MAX as u64;
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

enum UnderWay {
    AsAsked,
    /// Programs count on their registers being kept.
    Changed {
        asked: user_regs_struct,
        result: Option<i64>,
    },
    /// An `mmap` comes first, and then the call is made again.
    MakingRoom {
        asked: user_regs_struct,
    },
}

#[derive(Default)]
pub struct Thread {
    /// Memory of its own for new arguments. Its stack may have none to spare, as in Go.
    room: Option<u64>,
    under_way: Option<UnderWay>,
}

impl Thread {
    pub fn is_in_a_call(&self) -> bool {
        self.under_way.is_some()
    }

    /// Has the thread make `call` with a change. Returns that call, or nothing if it is put off.
    pub fn enter(
        &mut self,
        tracee: Tracee,
        call: &Call,
        change: Change,
        sees_exit: bool,
    ) -> Result<Option<Call>, Refusal> {
        let Change { number, arguments, result } = change;
        if number.is_none() && arguments.is_empty() {
            self.under_way = sees_exit.then_some(UnderWay::AsAsked);
            return Ok(Some(*call));
        }
        let mut changed = Call { number: number.unwrap_or(call.number), ..*call };
        let asked = ptrace::getregs(Pid::from_raw(tracee.0))?;
        let mut used = 0;
        for (index, argument) in arguments {
            changed.arguments[index] = match (argument, self.room) {
                (Argument::Value(value), _) => value,
                (Argument::Bytes(bytes), _) if used + bytes.len() as u64 > ROOM_BYTES => {
                    return Err(nix::Error::ENAMETOOLONG.into());
                }
                (Argument::Bytes(bytes), Some(room)) => {
                    seen(tracee, tracee.write(room + used, &bytes))?;
                    used += bytes.len() as u64;
                    room + used - bytes.len() as u64
                }
                (Argument::Bytes(_), None) => {
                    let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
                    let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
                    let arguments = [0, ROOM_BYTES, access, kind, u64::MAX, 0];
                    make(tracee, asked, &Call { number: libc::SYS_mmap, arguments, ..*call })?;
                    self.under_way = Some(UnderWay::MakingRoom { asked });
                    return Ok(None);
                }
            };
        }
        make(tracee, asked, &changed)?;
        self.under_way = Some(UnderWay::Changed { asked, result });
        Ok(Some(Call { number: call.number, ..changed }))
    }

    /// Takes the result that the kernel gave, and returns the one that the program gets. Nothing
    /// if its own call is still to come.
    pub fn leave(&mut self, tracee: Tracee, given: i64) -> Result<Option<i64>, Stopped> {
        let (registers, result) = match self.under_way.take() {
            None | Some(UnderWay::AsAsked) => return Ok(Some(given)),
            Some(UnderWay::Changed { asked, result }) => {
                let result = result.unwrap_or(given);
                (user_regs_struct { rax: result as u64, ..asked }, Some(result))
            }
            Some(UnderWay::MakingRoom { .. }) if given < 0 => {
                return Err(Stopped::new(
                    tracee,
                    "has no address space to spare",
                    "raise `ulimit -v`",
                ));
            }
            Some(UnderWay::MakingRoom { asked }) => {
                self.room = Some(given as u64);
                let rip = asked.rip - SYSCALL_INSTRUCTION_BYTES;
                (user_regs_struct { rax: asked.orig_rax, rip, ..asked }, None)
            }
        };
        // It fails only if the thread has just been killed.
        let _ = ptrace::setregs(Pid::from_raw(tracee.0), registers);
        Ok(result)
    }
}

fn make(tracee: Tracee, registers: user_regs_struct, call: &Call) -> nix::Result<()> {
    let ([rdi, rsi, rdx, r10, r8, r9], orig_rax) = (call.arguments, call.number as u64);
    let registers = user_regs_struct { rdi, rsi, rdx, r10, r8, r9, orig_rax, ..registers };
    ptrace::setregs(Pid::from_raw(tracee.0), registers)
}
