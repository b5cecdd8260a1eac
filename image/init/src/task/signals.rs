//! Which processes a task's signals reach.

use teesched_protocol::Audience;

use crate::{originals, processes, steps};

/// With `signals_steps`, the tasks of the job's steps get their signals directly, as on a node.
/// `srun` then gets none: it would pass one on a second time, and take SIGTERM for an order to kill.
pub fn sender(leader: i32, signals_steps: bool) -> impl Fn(i32, Audience) {
    let is_spared = move |pid: i32| {
        let program = processes::program(pid);
        signals_steps && originals::holds(&program) && program.ends_with("srun")
    };
    move |number, audience| {
        match audience {
            Audience::Leader => return processes::signal([leader], number),
            Audience::Steps => {}
            Audience::All => {
                let own = processes::own_descendants().into_iter();
                processes::signal(own.filter(|pid| !is_spared(*pid)), number);
            }
        }
        if signals_steps {
            processes::signal(steps::task_groups().into_iter().map(|group| -group), number);
        }
    }
}
