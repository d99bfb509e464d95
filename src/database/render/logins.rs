//! The logins of `pennant.logins`: one Secret each, beside the connection Secret.

use k8s_openapi::api::core::v1::{PodSpec, SecretVolumeSource, Volume, VolumeMount};
use serde::Deserialize;
use serde_json::Value;

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::generated_secrets::{GeneratedSecrets, SECRET_PLACEHOLDER, SeededGenerator};
use super::spec::{StringMap, build_string_map};
use super::{credential, pod};

/// Contains one directory per login, with the files `username` and `password`.
const LOGINS_DIRECTORY: &str = "/etc/logins";
/// The directory of the connection Secret.
const APPLICATION_LOGIN: &str = "application";
const PASSWORD_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const PASSWORD_LENGTH: usize = 32;

/// One of `pennant.logins`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct LoginSpec {
    pub(crate) name: String,
    pub(crate) username: String,
    /// Whether a rotation of the credentials replaces the password.
    pub(crate) rotate: bool,
}

/// A login's Secret without data.
pub(crate) struct LoginTemplate {
    spec: LoginSpec,
    base_object: Value,
}

fn format_secret_name(database: &str, login: &str) -> String {
    format!("{database}-{login}-credential")
}

/// Returns the logins of all components. Components share a login of the same name.
pub(crate) fn build_login_templates(database: &ResolvedDatabase) -> Vec<LoginTemplate> {
    let mut specs: Vec<_> = database
        .components
        .iter()
        .flat_map(|component| &component.definition.pennant.logins)
        .collect();
    specs.sort_by_key(|spec| &spec.name);
    specs.dedup_by_key(|spec| &spec.name);
    let build_template = |spec: &LoginSpec| LoginTemplate {
        spec: spec.clone(),
        base_object: database.build_base_object(
            "v1",
            "Secret",
            &format_secret_name(database.name, &spec.name),
            database.build_base_labels(),
        ),
    };
    specs.into_iter().map(build_template).collect()
}

impl LoginTemplate {
    /// Renders the Secret for one member. `connection` is the data of its connection Secret.
    pub(crate) fn render_secret(
        &self,
        generated: &GeneratedSecrets,
        connection: Option<&StringMap>,
    ) -> Value {
        // An adopted connection Secret can name the same user, who has only one password.
        let shared_password = connection
            .filter(|values| values.get("username") == Some(&self.spec.username))
            .and_then(|values| values.get("password"));
        let purpose = format!("login/{}", self.spec.name);
        let password = match shared_password {
            Some(password) => password.clone(),
            None if generated.is_placeholder() => SECRET_PLACEHOLDER.to_owned(),
            None if self.spec.rotate => generated.generate_password(&purpose),
            None => SeededGenerator::new(&generated.seed).generate_string(
                &purpose,
                PASSWORD_ALPHABET,
                PASSWORD_LENGTH,
            ),
        };
        let data = build_string_map([("username", &*self.spec.username), ("password", &password)]);
        credential::build_secret(&self.base_object, &data)
    }
}

/// Mounts the logins and the connection Secret in the first container. Unlike a variable, a mounted
/// file changes without a restart.
pub(crate) fn mount_logins(
    pod: &mut PodSpec,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Result<(), String> {
    let logins = &component.definition.pennant.logins;
    let Some(container) = pod.containers.first_mut().filter(|_| !logins.is_empty()) else {
        return Ok(());
    };
    let mut secrets = Vec::new();
    for LoginSpec { name, username, .. } in logins {
        let is_valid_name = (1..=32).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_lowercase())
            && ![APPLICATION_LOGIN, "conn"].contains(&name.as_str());
        if !is_valid_name || username.is_empty() {
            return Err(format!(
                "pennant.logins: {name:?} requires a username, and a name of 1 to 32 letters a-z \
                 other than {APPLICATION_LOGIN:?} and \"conn\""
            ));
        }
        secrets.push((name.as_str(), format_secret_name(database.name, name)));
    }
    if database.find_connection_component().is_some() {
        secrets.push((APPLICATION_LOGIN, database.format_credential_name()));
    }
    for (name, secret_name) in secrets {
        let volume_name = format!("login-{name}");
        let mount = VolumeMount {
            read_only: Some(true),
            ..pod::build_volume_mount(&volume_name, &format!("{LOGINS_DIRECTORY}/{name}"))
        };
        container.volume_mounts.get_or_insert_default().push(mount);
        pod.volumes.get_or_insert_default().push(Volume {
            name: volume_name,
            secret: Some(SecretVolumeSource {
                secret_name: Some(secret_name),
                ..SecretVolumeSource::default()
            }),
            ..Volume::default()
        });
    }
    Ok(())
}
