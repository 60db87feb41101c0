//! A step's standard input on one node: each byte is passed once to every task that takes it.

use std::time::Duration;

use rackem_proto::api::InputChunk;
use rackem_proto::node::StepProgress;
use tokio::io::Interest;
use tokio::net::unix::pipe::Sender;
use tokio::sync::{mpsc, watch};

/// Ctrl-D.
const END_OF_FILE: u8 = 4;
const END_OF_FILE_INTERVAL: Duration = Duration::from_millis(500);

pub struct Input {
    /// The offset up to which it has been queued. The leader bounds how far that gets ahead of the tasks.
    queued: u64,
    queue: Option<mpsc::UnboundedSender<Vec<u8>>>,
}

impl Input {
    pub fn start(mut tasks: Vec<Sender>, is_terminal: bool, progress: watch::Sender<StepProgress>) -> Input {
        let (queue, mut chunks) = mpsc::unbounded_channel::<Vec<u8>>();
        let mut ending = progress.subscribe();
        let pass_on = async move {
            while let Some(data) = chunks.recv().await {
                for task in std::mem::take(&mut tasks) {
                    // One that has closed its input gets no more.
                    tasks.extend(write(&task, &data).await.is_ok().then_some(task));
                }
                progress.send_modify(|progress| progress.input_taken += data.len() as u64);
            }
            // A Ctrl-D ends only one read, and is lost if it waits while a shell changes the terminal's mode.
            if let Some(terminal) = tasks.first().filter(|_| is_terminal) {
                while write(terminal, &[END_OF_FILE]).await.is_ok() {
                    tokio::time::sleep(END_OF_FILE_INTERVAL).await;
                }
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                () = pass_on => {}
                () = async { drop(ending.wait_for(|progress| progress.ended).await) } => {}
            }
        });
        Input { queued: 0, queue: Some(queue) }
    }

    /// A new leader repeats what the old one may have sent.
    pub fn add(&mut self, InputChunk { offset, data, end }: InputChunk) {
        let Some(new) = self.queued.checked_sub(offset).and_then(|known| data.get(known as usize..)) else { return };
        self.queued += new.len() as u64;
        let _ = self.queue.as_ref().filter(|_| !new.is_empty()).map(|queue| queue.send(new.to_vec()));
        self.queue.take_if(|_| end);
    }
}

async fn write(task: &Sender, mut data: &[u8]) -> std::io::Result<()> {
    while !data.is_empty() {
        // A terminal that has hung up stays ready, and full.
        if task.ready(Interest::WRITABLE).await?.is_write_closed() {
            return Err(std::io::ErrorKind::BrokenPipe.into());
        }
        match task.try_write(data) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            written => data = &data[written?..],
        }
    }
    Ok(())
}
