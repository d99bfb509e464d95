//! Commands that read and write objects.

pub(crate) mod apply;
pub(crate) mod apply_order;
pub(crate) mod binding_index;
pub(crate) mod delete;
mod get;
pub(crate) mod lookup;
mod promote;
mod prune;
pub(crate) mod resource_args;

use std::process::ExitCode;

use serde_json::Value;

use super::connection::ConnectionArgs;
use super::{MAX_CONCURRENT_REQUESTS, block_on};
use crate::api::labels;
use crate::api::object::{ObjectExt, as_items, escape_control_chars};

#[derive(clap::Subcommand)]
pub(crate) enum ObjectsCommand {
    /// Validate manifests, then apply them to the hub in dependency order
    Apply(apply::ApplyArgs),
    /// Delete objects from the hub, and their propagated objects from members
    Delete(delete::DeleteArgs),
    /// List objects on the hub or across members
    Get(get::GetArgs),
    /// List the orphaned objects on members, and delete them after confirmation
    Prune(prune::PruneArgs),
    /// Create a template from a member's object, and adopt that object without recreating it
    Promote(promote::PromoteArgs),
}

impl ObjectsCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<ExitCode> {
        match self {
            Self::Apply(args) => block_on(apply::run_apply(args, connection_args))?,
            Self::Delete(args) => block_on(delete::run_delete(args, connection_args))?,
            Self::Get(args) => block_on(get::run_get(args, connection_args))?,
            Self::Promote(args) => block_on(promote::run_promote(args, connection_args))?,
            Self::Prune(args) => block_on(prune::run_prune(args, connection_args))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub(crate) fn is_deletion_protected(object: &Value) -> bool {
    object.get_label(labels::DELETION_PROTECTED) == Some("Always")
}

/// Returns whether an owner reference of `object` has `controller: true`.
fn has_controller_owner(object: &Value) -> bool {
    as_items(&object["metadata"]["ownerReferences"])
        .iter()
        .any(|owner| owner["controller"] == true)
}

/// Prints `line` to standard output. Write errors are ignored, so that they cannot abort a change.
pub(crate) fn print_progress(line: &str) {
    let _ = super::write_stdout(escape_control_chars(line) + "\n");
}

/// Fails unless `errors` is empty. The message has one line per error, followed by `consequence`.
pub(crate) fn ensure_no_errors(errors: &[String], consequence: &str) -> anyhow::Result<()> {
    let lines: Vec<_> = errors
        .iter()
        .map(|error| escape_control_chars(error))
        .collect();
    anyhow::ensure!(errors.is_empty(), "{}\n{consequence}", lines.join("\n"));
    Ok(())
}
