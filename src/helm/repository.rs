//! Downloads a chart from an HTTP or OCI repository with `helm pull`.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::process::{self, ProcessError, ProcessLimits};
use super::{RenderError, create_work_directory, read_packaged_chart};
use crate::api::application::HelmSource;
use crate::api::object::ObjectExt;
use crate::api::secret::{decode_secret_text, merge_string_data};

/// The environment variables that a download inherits, besides their lower-case forms.
const NETWORK_VARIABLES: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

/// The content of the Secret in `spec.source.helm.secretRef`.
#[derive(Clone, Default, PartialEq)]
pub(super) struct RepositoryCredentials {
    username: String,
    password: String,
    ca_bundle: String,
}

impl RepositoryCredentials {
    pub(super) fn from_secret(mut secret: Value) -> Result<Self, String> {
        merge_string_data(&mut secret);
        let [username, password, ca_bundle] = ["username", "password", "ca.crt"]
            .map(|key| decode_secret_text(&secret, key).unwrap_or_default());
        if username.is_empty() != password.is_empty()
            || (password.is_empty() && ca_bundle.is_empty())
        {
            return Err(format!(
                "{} requires the keys username and password, or ca.crt",
                secret.to_key()
            ));
        }
        Ok(Self {
            username,
            password,
            ca_bundle,
        })
    }

    fn encode_basic_auth(&self) -> String {
        BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password))
    }

    /// A server can quote the credentials in its response.
    fn redact_message(&self, message: String) -> String {
        if self.password.is_empty() {
            return message;
        }
        [&self.encode_basic_auth(), &self.password, &self.username]
            .into_iter()
            .fold(message, |message, value| message.replace(value, "***"))
    }
}

/// Whether `repository` is one of `allowed_urls`, or is under one's path.
pub(super) fn is_repository_allowed(repository: &str, allowed_urls: &[String]) -> bool {
    allowed_urls.iter().any(|url| {
        let remainder = repository.strip_prefix(url.trim_end_matches('/'));
        remainder.is_some_and(|path| path.is_empty() || path.starts_with('/'))
    })
}

/// Returns the chart's archive. An empty `source.version` selects the latest one. The credentials
/// are passed in files, since other users can read a process's arguments.
pub(super) async fn pull_chart(
    executable: &Path,
    source: &HelmSource,
    credentials: &RepositoryCredentials,
    limits: ProcessLimits,
) -> Result<Vec<u8>, RenderError> {
    let directory = create_work_directory()?;
    let directory = directory.path();
    let repository = source.repository.trim_end_matches('/');
    let ca_file = if credentials.ca_bundle.is_empty() {
        ""
    } else {
        "ca.crt"
    };
    let host = repository.split('/').nth(2).unwrap_or_default();
    let mut registry_config = json!({"auths": {}});
    if !credentials.password.is_empty() {
        registry_config["auths"][host] = json!({"auth": credentials.encode_basic_auth()});
    }
    let repository_config = json!({"repositories": [{
        "name": "source",
        "url": repository,
        "username": credentials.username,
        "password": credentials.password,
        "caFile": ca_file,
    }]});
    fs::write(directory.join("ca.crt"), &credentials.ca_bundle)?;
    fs::write(directory.join("registry.json"), registry_config.to_string())?;
    fs::write(
        directory.join("repositories.yaml"),
        repository_config.to_string(),
    )?;

    fs::create_dir(directory.join("output"))?;

    let build_command = || {
        let mut command = process::build_command(executable, directory);
        let inherited_variables = std::env::vars_os().filter(|(name, _)| {
            NETWORK_VARIABLES
                .iter()
                .any(|variable| name.eq_ignore_ascii_case(variable))
        });
        command
            .envs(inherited_variables)
            .env("HELM_REGISTRY_CONFIG", directory.join("registry.json"))
            .env(
                "HELM_REPOSITORY_CONFIG",
                directory.join("repositories.yaml"),
            );
        command
    };
    let convert_error = |error: ProcessError| {
        RenderError::new_transient(format!(
            "cannot download chart {} from {repository}: helm {}",
            format!("{} {}", source.chart, source.version).trim_end(),
            credentials.redact_message(error.to_string())
        ))
    };
    if !source.is_oci() {
        let mut command = build_command();
        command.args(["repo", "update", "source"]);
        process::run_with_limits(command, &[], limits)
            .await
            .map_err(convert_error)?;
    }
    let location = if source.is_oci() {
        repository
    } else {
        "source"
    };
    let mut command = build_command();
    command.args([
        "pull".to_owned(),
        format!("{location}/{}", source.chart),
        format!("--version={}", source.version),
        format!("--ca-file={ca_file}"),
        format!("--plain-http={}", source.plain_http),
        "--destination=output".to_owned(),
    ]);
    process::run_with_limits(command, &[], limits)
        .await
        .map_err(convert_error)?;
    read_packaged_chart(&directory.join("output"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allow_list_matches_whole_path_segments() {
        let allowed_urls =
            ["https://example.com/team/", "oci://registry.example"].map(String::from);
        for (repository, expected) in [
            ("https://example.com/team", true),
            ("https://example.com/team/stable/", true),
            ("oci://registry.example/charts", true),
            ("https://example.com/team-b", false),
            ("http://example.com/team", false),
            ("oci://registry.example.org", false),
            ("oci://registry.example:5000", false),
        ] {
            assert_eq!(
                is_repository_allowed(repository, &allowed_urls),
                expected,
                "{repository}"
            );
        }
    }
}
