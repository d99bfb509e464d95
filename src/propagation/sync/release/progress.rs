//! How far a revision of an application has advanced on one member. It is stored on the member, as
//! the hash annotation of the release record.

use std::fmt;

/// Selects the hooks of a revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReleaseOperation {
    Install,
    Upgrade,
    Rollback,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ReleasePhase {
    PreHooks,
    /// The objects are applied, and then the post-hooks run.
    PostHooks,
    Complete,
}

/// Stored data: the names must not change.
impl ReleaseOperation {
    const ALL: [Self; 4] = [Self::Install, Self::Upgrade, Self::Rollback, Self::Delete];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Install => "install",
            Self::Upgrade => "upgrade",
            Self::Rollback => "rollback",
            Self::Delete => "delete",
        }
    }
}

impl ReleasePhase {
    const ALL: [Self; 3] = [Self::PreHooks, Self::PostHooks, Self::Complete];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::PreHooks => "pre",
            Self::PostHooks => "post",
            Self::Complete => "complete",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ReleaseProgress {
    pub(super) revision: String,
    pub(super) operation: ReleaseOperation,
    pub(super) phase: ReleasePhase,
    /// The number of hooks of `phase` that have succeeded.
    pub(super) hook_count: usize,
    /// Whether the next hook has failed. Set only if its deletion policy removes that evidence.
    pub(super) has_failed: bool,
    /// The last earlier revision whose objects were applied. Empty during an installation.
    pub(super) previous_revision: String,
    /// The number of operations that have started before this one.
    pub(super) serial: u64,
}

impl ReleaseProgress {
    /// Parses the `Display` form.
    pub(super) fn from_annotation(annotation: &str) -> Option<Self> {
        let fields: Vec<&str> = annotation.split('.').collect();
        let [
            revision,
            operation,
            phase,
            hook_count,
            result,
            previous_revision,
            serial,
        ] = fields[..]
        else {
            return None;
        };
        Some(Self {
            revision: revision.to_owned(),
            operation: (ReleaseOperation::ALL.into_iter())
                .find(|candidate| candidate.as_str() == operation)?,
            phase: (ReleasePhase::ALL.into_iter()).find(|candidate| candidate.as_str() == phase)?,
            hook_count: hook_count.parse().ok()?,
            has_failed: result == "failed",
            previous_revision: previous_revision.to_owned(),
            serial: serial.parse().ok()?,
        })
    }

    /// The last revision whose objects were applied, at least in part.
    pub(super) fn get_applied_revision(&self) -> &str {
        match self.phase {
            ReleasePhase::PreHooks => &self.previous_revision,
            _ if self.operation == ReleaseOperation::Delete => "",
            _ => &self.revision,
        }
    }

    /// Helm's name for the hooks of `phase`, such as `pre-upgrade`.
    pub(super) fn format_event(&self, phase: ReleasePhase) -> String {
        format!("{}-{}", phase.as_str(), self.operation.as_str())
    }
}

impl fmt::Display for ReleaseProgress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}.{}.{}.{}.{}.{}.{}",
            self.revision,
            self.operation.as_str(),
            self.phase.as_str(),
            self.hook_count,
            if self.has_failed { "failed" } else { "ok" },
            self.previous_revision,
            self.serial
        )
    }
}
