//! Diagnostic output of commands.

/// Writes one line to standard error, with control characters escaped. Unlike `eprintln!`, it does
/// not panic on a closed pipe, which would abort a command between two writes.
macro_rules! print_stderr {
    ($($format:tt)*) => {{
        let line = $crate::api::object::escape_control_chars(&format!($($format)*)) + "\n";
        let write = || std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        let _ = $crate::runtime::progress::suspend_progress(write);
    }};
}

pub(crate) use print_stderr;
