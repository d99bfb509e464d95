//! The progress line of a long command. It is drawn only if standard error is a terminal.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::api::object::escape_control_chars;

const REDRAW_INTERVAL: Duration = Duration::from_millis(120);

static PROGRESS_LINES: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A line that is shown until this value is dropped.
#[must_use]
pub(crate) struct Progress(ProgressBar);

impl Progress {
    /// Shows `description` and the elapsed time.
    pub(crate) fn start_spinner(description: &str) -> Self {
        Self::start_line(description, "{spinner} {elapsed:>3} {wide_msg}", 0)
    }

    /// Also shows how many of `total_count` items are complete.
    pub(crate) fn start_counter(description: &str, total_count: usize) -> Self {
        if total_count == 0 {
            return Self(ProgressBar::hidden());
        }
        let template = "{spinner} {elapsed:>3} {pos}/{len} {wide_msg}";
        Self::start_line(description, template, total_count)
    }

    fn start_line(description: &str, template: &str, total_count: usize) -> Self {
        if PROGRESS_LINES.is_hidden() {
            return Self(ProgressBar::hidden());
        }
        let bar = PROGRESS_LINES.add(ProgressBar::new(total_count as u64));
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style);
        }
        bar.set_message(escape_control_chars(description));
        bar.enable_steady_tick(REDRAW_INTERVAL);
        Self(bar)
    }

    pub(crate) fn increment_count(&self) {
        self.0.inc(1);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Calls `write` with the progress lines erased, so that its output does not interleave with them.
pub(crate) fn suspend_progress<T>(write: impl FnOnce() -> T) -> T {
    PROGRESS_LINES.suspend(write)
}
