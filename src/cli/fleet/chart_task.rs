//! The steps that the chart's Jobs run, since its images have no shell.

mod encryption;
mod keys;

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;

use crate::cli::connection::ConnectionArgs;
use crate::cli::{block_on, write_stdout};

/// Exceeds the deadline of a snapshot Job, so no running Job owns an older file.
const ABANDONED_FILE_AGE: Duration = Duration::from_hours(1);

#[derive(clap::Subcommand)]
pub(crate) enum ChartTaskCommand {
    /// Create the Secrets of a release, unless they exist
    GenerateKeys(keys::GenerateKeysArgs),
    /// Encrypt the Secrets that etcd has in plain text, and discard their earlier revisions
    EncryptSecrets(encryption::EncryptSecretsArgs),
    /// Name a new snapshot by its time, and delete the oldest in its directory
    RotateSnapshots {
        /// The new snapshot
        file: PathBuf,
        /// The number of snapshots to retain
        #[arg(long, value_name = "N")]
        keep: NonZero<usize>,
    },
}

impl ChartTaskCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
        match self {
            Self::GenerateKeys(args) => block_on(keys::generate_keys(args, connection_args)),
            Self::EncryptSecrets(args) => {
                block_on(encryption::encrypt_secrets(args, connection_args))
            }
            Self::RotateSnapshots { file, keep } => {
                let path = rotate_snapshots(&file, keep, Timestamp::now())
                    .with_context(|| format!("cannot rotate the snapshot {}", file.display()))?;
                write_stdout(format!("saved {}\n", path.display()))
            }
        }
    }
}

/// Returns the new path of `file`. Nothing is deleted unless it exists.
fn rotate_snapshots(file: &Path, keep: NonZero<usize>, now: Timestamp) -> anyhow::Result<PathBuf> {
    let new_path = file.with_file_name(now.strftime("hub-%Y%m%dT%H%M%SZ.db").to_string());
    fs::rename(file, &new_path)?;
    let directory = std::path::absolute(&new_path)?.with_file_name("");
    let mut earlier_snapshots = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("hub-") && name.ends_with("Z.db") && !new_path.ends_with(&name) {
            earlier_snapshots.push(entry.path());
        } else if name.starts_with("new-")
            && (entry.metadata()?.modified()?.elapsed()).is_ok_and(|age| age > ABANDONED_FILE_AGE)
        {
            fs::remove_file(entry.path())?;
        }
    }
    earlier_snapshots.sort();
    for path in earlier_snapshots.iter().rev().skip(keep.get() - 1) {
        fs::remove_file(path)?;
    }
    Ok(new_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_newest_snapshots_and_unrelated_files() {
        let directory = tempfile::tempdir().unwrap();
        let create_file = |name: &str| fs::File::create(directory.path().join(name)).unwrap();
        for name in [
            "hub-20260101T000000Z.db",
            "hub-20260102T000000Z.db",
            "mine.db",
            "new-a.db",
            "new-b.db.part",
        ] {
            create_file(name);
        }
        create_file("new-c.db.part")
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        let rotate = |name: &str, keep| {
            let now = "2026-01-03T04:05:06Z".parse().unwrap();
            rotate_snapshots(
                &directory.path().join(name),
                NonZero::new(keep).unwrap(),
                now,
            )
        };
        assert!(rotate("absent.db", 1).is_err());
        rotate("new-a.db", 2).unwrap();
        let entries = fs::read_dir(directory.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(
            names,
            [
                "hub-20260102T000000Z.db",
                "hub-20260103T040506Z.db",
                "mine.db",
                "new-b.db.part"
            ]
        );
    }
}
