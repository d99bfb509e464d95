//! Parameters of the `pods/exec` subresource.

/// A command to run in a container. Audit logs record it, so it must not contain a password.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExecCommand {
    /// The container's name.
    pub(crate) container: String,
    /// The executable and its arguments.
    pub(crate) command: Vec<String>,
}
