//! A background thread that ends with its owner.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

/// A thread that reads messages from a channel. Dropping this closes the channel, and waits for the thread to end.
#[derive(Debug)]
pub struct Worker<T = ()>(Option<(Sender<T>, JoinHandle<()>)>);

impl<T: Send + 'static> Worker<T> {
    /// Starts the thread. `body` must return soon after its channel has closed.
    pub fn spawn(name: String, body: impl FnOnce(Receiver<T>) + Send + 'static) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        Ok(Self(Some((sender, thread::Builder::new().name(name).spawn(move || body(receiver))?))))
    }

    /// Returns false if the thread has ended.
    pub fn send(&self, message: T) -> bool {
        self.0.as_ref().is_some_and(|(sender, _)| sender.send(message).is_ok())
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            // A panic in the thread has been printed already.
            let _ = thread.join();
        }
    }
}
