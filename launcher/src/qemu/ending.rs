//! When a guest may end: once its own tasks have left, and those of all the guests that it is linked to.

use std::collections::BTreeMap;
use std::net::Shutdown;

use teesched_protocol::send;

use super::process::Qemu;
use super::rendezvous::{Leaving, Notice, Parting};
use super::tasks::Task;
use crate::link::Link;

#[derive(Default)]
pub struct Ending {
    /// The last of its own tasks, once that has left.
    pub last: Option<usize>,
    /// Of all that have left.
    pub leaving: Leaving,
    /// The other guests whose tasks have ended, by place, and whether they ran out of memory.
    pub done: BTreeMap<usize, bool>,
    pub asked_to_end_steps: bool,
}

impl Ending {
    /// Lets task `id` go, unless it is the last of the guest's own. That one waits for the guest's
    /// end, and so stays on the list. Returns whether it is that one.
    pub fn take_leave(
        &mut self,
        tasks: &mut BTreeMap<usize, Task>,
        id: usize,
        leaving: &Leaving,
        qemu: &Qemu,
    ) -> bool {
        self.leaving.had_steps |= leaving.had_steps;
        self.leaving.out_of_memory |= leaving.out_of_memory;
        if tasks.iter().filter(|(_, task)| task.is_own).map(|(id, _)| *id).eq([id]) {
            self.last = Some(id);
        } else if let Some(task) = tasks.remove(&id) {
            let last_messages = qemu.console.last_from_qemu();
            let _ = send(
                &*task.control,
                &Notice::Left(Parting { last_messages, ..Parting::default() }),
            );
            let _ = task.control.shutdown(Shutdown::Both);
        }
        self.last == Some(id)
    }

    /// Whether the script has ended, which alone lets the tasks that hold the other guests go.
    pub fn has_script_ended(&self, link: Option<&Link>) -> bool {
        link.is_some_and(|link| self.done.contains_key(&link.nodes.first))
    }

    pub fn is_due(&self, link: Option<&Link>) -> bool {
        let mut others = link.into_iter().flat_map(|link| link.nodes.others());
        self.last.is_some() && others.all(|place| self.done.contains_key(&place))
    }

    /// The other nodes whose guests ran out.
    pub fn short_of_memory(&self, link: Option<&Link>) -> Vec<String> {
        let short = self.done.iter().filter(|(_, ran_out)| **ran_out);
        short.filter_map(|(place, _)| Some(link?.nodes.list[*place].name.clone())).collect()
    }
}
