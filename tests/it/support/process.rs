use std::{
    fs::{self, File},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::eventually;

/// A child with a folder of its own, whose output goes to a file there. Killed when dropped.
pub struct Process {
    child: Child,
    folder: TempDir,
}

impl Process {
    /// Runs in `folder`.
    pub fn spawn(command: &mut Command, folder: TempDir) -> Self {
        let log = File::create(folder.path().join("output.log")).unwrap();
        command
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, folder }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A file in the process's folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("output.log")).unwrap()).into_owned()
    }

    /// Waits for a whole line of output that contains `text`, and returns it.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let find = || {
            self.log()
                .split_inclusive('\n')
                .find(|line| line.contains(text) && line.ends_with('\n'))
                .map(str::to_owned)
        };
        eventually(&format!("the log says {text:?}"), || find().is_some());
        find().unwrap().trim_end().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", || self.has_exited());
        self.child.wait().unwrap()
    }

    /// Sends the signal and waits for the exit. The folder stays.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the end of a process's output\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(1500))..]
            );
        }
    }
}

/// A port below the kernel's own range, so that no outgoing connection takes it meanwhile, and
/// with room for a cluster bus 10,000 above.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || (12_000 + (std::process::id() * 613 + TAKEN.fetch_add(1, Relaxed)) % 10_000) as u16;
    std::iter::repeat_with(next).find(|&port| is_free(port) && is_free(port + 10_000)).unwrap()
}

/// Binds without listening. A child that another thread is starting holds a copy of the socket for
/// a moment, and a listening one would keep the port from its server.
pub(super) fn is_free(port: u16) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], port)).into()).is_ok()
}
