//! This process's terminal and standard input, while a step has them.

use std::io::{self, IsTerminal, Read};

use rackem_client::Step;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// While this lives, every key goes to the step, Ctrl-C too.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> Option<Raw> {
        let before = tcgetattr(io::stdin()).ok().filter(|_| !is_in_background())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Raw(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// There, touching the terminal would suspend this process.
fn is_in_background() -> bool {
    io::stdin().is_terminal() && tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

pub fn pass_size(step: &Step) {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())).ok().filter(|size| size.ws_row > 0);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    step.resize(rows, columns);
}

pub async fn pass_resizes(step: &Step) -> io::Result<()> {
    let mut resizes = signal(SignalKind::window_change())?;
    loop {
        pass_size(step);
        resizes.recv().await;
    }
}

pub async fn pass_input(step: &Step, has_terminal: bool) {
    // One that has hung up no longer passes for a terminal.
    let is_typed = io::stdin().is_terminal();
    let (chunks, mut read) = mpsc::channel(1);
    // A read cannot be cancelled, so it has a thread that nobody waits for.
    std::thread::spawn(move || {
        let mut buffer = vec![0; 32 << 10];
        while !is_in_background() {
            match io::stdin().read(&mut buffer) {
                Ok(length @ 1..) if chunks.blocking_send(buffer[..length].to_vec()).is_ok() => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return,
            }
        }
    });
    let mut is_within_line = false;
    while let Some(chunk) = read.recv().await {
        step.write(&chunk).await;
        is_within_line = !matches!(chunk.last(), Some(b'\n' | b'\r'));
    }
    // A raw terminal's input ends only when it hangs up. Ctrl-D would reach what should outlive it, such as tmux's shells.
    if has_terminal && is_typed && !is_in_background() {
        step.stop();
        return;
    }
    // A shell takes Ctrl-D for the end only on an empty line.
    if has_terminal && is_within_line && !is_typed {
        step.write(b"\n").await;
    }
    step.close_input();
}
