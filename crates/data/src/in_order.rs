//! Runs jobs on all threads and hands back their results in the order given.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, sync_channel};

use rayon::Scope;

pub struct InOrder<'a, 'scope, T> {
    scope: &'a Scope<'scope>,
    pending: VecDeque<Receiver<T>>,
}

impl<'a, 'scope, T: Send + 'scope> InOrder<'a, 'scope, T> {
    pub fn new(scope: &'a Scope<'scope>) -> Self {
        Self { scope, pending: VecDeque::new() }
    }

    /// Starts `job`. With enough jobs under way to keep every thread busy, waits for the oldest.
    pub fn push(&mut self, job: impl FnOnce() -> T + Send + 'scope) -> Option<T> {
        let (sender, receiver) = sync_channel(1);
        // Nobody listens once an earlier job has failed.
        self.scope.spawn(move |_| drop(sender.send(job())));
        self.pending.push_back(receiver);
        (self.pending.len() > 2 * rayon::current_num_threads() + 2).then(|| self.pop()).flatten()
    }

    /// Waits for the oldest job. If it panicked, the scope passes that on when it ends.
    pub fn pop(&mut self) -> Option<T> {
        self.pending.pop_front()?.recv().ok()
    }
}
