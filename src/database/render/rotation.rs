//! Replaces a member's generated passwords when the database's annotation asks for it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::admission::format_annotation_path;
use super::agent::AgentDriver;
use super::component::ResolvedDatabase;
use super::generated_secrets::{
    GeneratedSecrets, PASSWORD_TOKEN, SECRET_PLACEHOLDER, SeededGenerator,
};
use super::labels;
use crate::api::FieldError;
use crate::api::object::ObjectExt;

/// The key of the member's seed Secret that stores its [`PasswordRotation`].
pub(super) const ROTATION_KEY: &str = "rotation";
const PASSWORD_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const PASSWORD_LENGTH: usize = 32;

/// The last rotation on one member.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct PasswordRotation {
    /// The value of [`labels::ROTATE_CREDENTIALS`] that caused it.
    time: Timestamp,
    /// New random bytes, so that no earlier Secret predicts the new passwords.
    seed: String,
}

/// Returns the value of [`labels::ROTATE_CREDENTIALS`], if `database` has one.
pub(super) fn parse_rotation_time(
    database: &ResolvedDatabase,
) -> Result<Option<Timestamp>, FieldError> {
    let Some(text) = database.object.get_annotation(labels::ROTATE_CREDENTIALS) else {
        return Ok(None);
    };
    let build_error = |message: String| {
        FieldError::new(format_annotation_path(labels::ROTATE_CREDENTIALS), message)
    };
    let connection_component = database.find_connection_component();
    if connection_component.and_then(|component| component.definition.pennant.agent)
        != Some(AgentDriver::Postgresql)
    {
        let definition = database.definition.object.to_key();
        return Err(build_error(format!("is not supported by {definition}")));
    }
    text.parse()
        .map(Some)
        .map_err(|_| build_error("must be a time, such as 2027-01-08T12:00:00Z".into()))
}

impl GeneratedSecrets {
    /// Derives the password for `purpose`, which changes at each rotation.
    pub(super) fn generate_password(&self, purpose: &str) -> String {
        if self.is_placeholder() {
            return SECRET_PLACEHOLDER.to_owned();
        }
        let seed = self.rotation.as_ref().map_or(&self.seed, |last| &last.seed);
        SeededGenerator::new(seed).generate_string(purpose, PASSWORD_ALPHABET, PASSWORD_LENGTH)
    }

    /// Only a later time rotates, so removing or reverting the annotation changes no password.
    pub(super) fn is_rotation_due(&self, requested_time: Option<Timestamp>) -> bool {
        requested_time > self.rotation.as_ref().map(|last| last.time)
    }

    pub(super) fn rotate_if_due(&mut self, requested_time: Option<Timestamp>, seed: &[u8; 32]) {
        let Some(time) = requested_time.filter(|_| self.is_rotation_due(requested_time)) else {
            return;
        };
        let seed = hex::encode(seed);
        self.rotation = Some(PasswordRotation { time, seed });
        let password = self.generate_password("connection");
        self.tokens.insert(PASSWORD_TOKEN.into(), password.clone());
        self.login.insert("password".into(), password);
    }
}
