//! Builds the final pod spec from a component definition. Any change to the output restarts
//! databases.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource,
    EnvFromSource, EnvVar, EnvVarSource, KeyToPath, ObjectFieldSelector, PodSpec,
    SecretKeySelector, SecretVolumeSource, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::generated_secrets::IDENTITY_SUFFIX_PLACEHOLDER;
use super::spec::{StringMap, canonicalize_quantities};
use super::{labels, scheduling};
use crate::api::budget;
use crate::api::object::ObjectExt;

pub(crate) const TLS_DIRECTORY: &str = "/etc/pki/tls";
/// The CA bundle, the certificate and the private key.
pub(crate) const TLS_FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

const CREDENTIAL_NAME_PLACEHOLDER: &str = "$(CONN_CREDENTIAL_SECRET_NAME)";
const FIELD_VARIABLES: [(&str, &str); 11] = [
    ("KB_POD_NAME", "metadata.name"),
    ("KB_POD_UID", "metadata.uid"),
    ("KB_NAMESPACE", "metadata.namespace"),
    ("KB_SA_NAME", "spec.serviceAccountName"),
    ("KB_NODENAME", "spec.nodeName"),
    ("KB_HOST_IP", "status.hostIP"),
    ("KB_POD_IP", "status.podIP"),
    ("KB_POD_IPS", "status.podIPs"),
    ("KB_HOSTIP", "status.hostIP"),
    ("KB_PODIP", "status.podIP"),
    ("KB_PODIPS", "status.podIPs"),
];

pub(crate) fn into_non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    Some(items).filter(|items| !items.is_empty())
}

pub(crate) fn build_literal_env(name: &str, value: &str) -> EnvVar {
    EnvVar {
        name: name.to_owned(),
        value: Some(value.to_owned()),
        value_from: None,
    }
}

pub(crate) fn build_field_ref_env(name: &str, path: &str) -> EnvVar {
    let field_ref = Some(ObjectFieldSelector {
        api_version: Some("v1".into()),
        field_path: path.to_owned(),
    });
    EnvVar {
        name: name.to_owned(),
        value: None,
        value_from: Some(EnvVarSource {
            field_ref,
            ..Default::default()
        }),
    }
}

pub(crate) fn build_secret_ref_env(name: &str, secret: &str, key: &str) -> EnvVar {
    let secret_key_ref = Some(SecretKeySelector {
        name: secret.to_owned(),
        key: key.to_owned(),
        optional: None,
    });
    let value_from = Some(EnvVarSource {
        secret_key_ref,
        ..Default::default()
    });
    EnvVar {
        name: name.to_owned(),
        value: None,
        value_from,
    }
}

/// Replaces the connection Secret's name placeholder in `env` with `credential`.
pub(crate) fn substitute_credential_name(env: &mut [EnvVar], credential: &str) {
    for selector in env
        .iter_mut()
        .filter_map(|variable| variable.value_from.as_mut()?.secret_key_ref.as_mut())
    {
        selector.name = selector
            .name
            .replace(CREDENTIAL_NAME_PLACEHOLDER, credential);
    }
}

pub(crate) fn build_volume_mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount {
        name: volume.to_owned(),
        mount_path: path.to_owned(),
        ..Default::default()
    }
}

pub(crate) fn iter_volume_mounts(container: &Container) -> impl Iterator<Item = &VolumeMount> {
    container.volume_mounts.iter().flatten()
}

/// Iterates over the ports of all containers except init containers.
pub(crate) fn iter_container_ports(pod: &PodSpec) -> impl Iterator<Item = &ContainerPort> {
    pod.containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten())
}

pub(crate) fn iter_containers(pod: &PodSpec) -> impl Iterator<Item = &Container> {
    pod.containers
        .iter()
        .chain(pod.init_containers.iter().flatten())
}

pub(crate) fn iter_containers_mut(pod: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    pod.containers
        .iter_mut()
        .chain(pod.init_containers.iter_mut().flatten())
}

pub(crate) fn add_env_from(container: &mut Container, config_map: &str, optional: Option<bool>) {
    let config_map_ref = Some(ConfigMapEnvSource {
        name: config_map.to_owned(),
        optional,
    });
    container
        .env_from
        .get_or_insert_default()
        .push(EnvFromSource {
            config_map_ref,
            ..Default::default()
        });
}

pub(crate) fn parse_extra_env(database: &serde_json::Value) -> Result<StringMap, String> {
    let Some(text) = database.get_annotation(labels::EXTRA_ENV) else {
        return Ok(StringMap::new());
    };
    // serde's own message would quote the value.
    let mut extra: StringMap = serde_json::from_str(text).map_err(|error| {
        format!(
            "must be a JSON object of strings (line {}, column {})",
            error.line(),
            error.column()
        )
    })?;
    extra.retain(|name, value| !name.is_empty() && !value.is_empty());
    Ok(extra)
}

/// Builds the variables that precede a container's own, so that those can reference them.
fn build_injected_env(database: &ResolvedDatabase, component: &ResolvedComponent) -> Vec<EnvVar> {
    let mut env: Vec<_> = FIELD_VARIABLES
        .iter()
        .map(|(name, path)| build_field_ref_env(name, path))
        .collect();
    env.extend([
        build_literal_env("KB_CLUSTER_NAME", database.name),
        build_literal_env("KB_COMP_NAME", &component.spec.name),
        build_literal_env("KB_CLUSTER_COMP_NAME", &component.workload_name),
        build_literal_env("KB_CLUSTER_UID_POSTFIX_8", IDENTITY_SUFFIX_PLACEHOLDER),
        build_literal_env(
            "KB_POD_FQDN",
            "$(KB_POD_NAME).$(KB_CLUSTER_COMP_NAME)-headless.$(KB_NAMESPACE).svc",
        ),
    ]);
    if component.spec.tls {
        env.push(build_literal_env("KB_TLS_CERT_PATH", TLS_DIRECTORY));
        let names = ["KB_TLS_CA_FILE", "KB_TLS_CERT_FILE", "KB_TLS_KEY_FILE"];
        env.extend(
            names
                .iter()
                .zip(TLS_FILES)
                .map(|(name, file)| build_literal_env(name, file)),
        );
    }
    env.extend(
        parse_extra_env(database.object)
            .unwrap_or_default()
            .iter()
            .map(|(name, value)| build_literal_env(name, value)),
    );
    env
}

/// Injects the environment and default limits that every container of `component` has.
pub(crate) fn inject_component_env(
    container: &mut Container,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) {
    inject_env_and_limits(container, &build_injected_env(database, component));
    add_env_from(container, &component.format_env_name(), None);
}

/// Prepends `injected` to the environment, and sets unset limits to zero so that LimitRange
/// defaults do not apply.
pub(crate) fn inject_env_and_limits(container: &mut Container, injected: &[EnvVar]) {
    let container_env = container.env.take().unwrap_or_default();
    container.env = Some(deduplicate_env(
        injected.iter().cloned().chain(container_env),
    ));
    let resources = container.resources.get_or_insert_default();
    for name in ["cpu", "memory"] {
        if !resources
            .requests
            .as_ref()
            .is_some_and(|requests| requests.contains_key(name))
        {
            resources
                .limits
                .get_or_insert_default()
                .entry(name.into())
                .or_insert_with(|| Quantity("0".into()));
        }
    }
    canonicalize_quantities(&mut resources.limits);
    canonicalize_quantities(&mut resources.requests);
}

/// Server-side apply rejects duplicate names. The last definition takes precedence, as in the
/// kubelet, and references to an earlier definition keep their value. The result is incomplete if
/// the render exceeds a limit.
fn deduplicate_env(variables: impl Iterator<Item = EnvVar>) -> Vec<EnvVar> {
    let mut env: Vec<EnvVar> = Vec::new();
    for variable in variables.take_while(|_| budget::check_limits().is_ok()) {
        let previous_index = env
            .iter()
            .position(|previous| previous.name == variable.name);
        env.push(variable);
        let Some(index) = previous_index else {
            continue;
        };
        let reference = format!("$({})", env[index].name);
        let is_referenced = env[index + 1..].iter().any(|later| {
            later
                .value
                .as_ref()
                .is_some_and(|text| text.contains(&reference))
        });
        if env.last() == env.get(index) || (is_referenced && env[index].value_from.is_some()) {
            // Move the later definition to `index`, so that the variables in between can still
            // reference it.
            env.swap_remove(index);
            continue;
        }
        let previous_value = env.remove(index).value.unwrap_or_default();
        for value in env[index..]
            .iter_mut()
            .filter_map(|later| later.value.as_mut())
        {
            let added_bytes = value.matches(&reference).count() * previous_value.len();
            if budget::charge_memory(added_bytes).is_ok() {
                *value = value.replace(&reference, &previous_value);
            }
        }
    }
    env
}

/// Builds the pod spec that templates read: with scheduling constraints, the environment and the
/// user's volumes.
pub(crate) fn build_base_pod_spec(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> PodSpec {
    let mut pod = component.pod.clone();
    scheduling::apply_scheduling_constraints(&mut pod, database, component);
    let credential = database.format_credential_name();
    for container in iter_containers_mut(&mut pod) {
        substitute_credential_name(
            container.env.as_deref_mut().unwrap_or_default(),
            &credential,
        );
        for secret_ref in container
            .env_from
            .iter_mut()
            .flatten()
            .filter_map(|env_source| env_source.secret_ref.as_mut())
        {
            secret_ref.name = secret_ref
                .name
                .replace(CREDENTIAL_NAME_PLACEHOLDER, &credential);
        }
        inject_component_env(container, database, component);
    }
    for resource in component.spec.iter_user_resources() {
        let volume = Volume {
            name: resource.name.clone(),
            config_map: resource.config_map.clone(),
            secret: resource.secret.clone(),
            ..Default::default()
        };
        pod.volumes.get_or_insert_default().push(volume);
        for container in pod
            .containers
            .iter_mut()
            .filter(|container| resource.as_volume_from.contains(&container.name))
        {
            let sub_path = resource.sub_path.clone().filter(|path| !path.is_empty());
            let mount = VolumeMount {
                sub_path,
                ..build_volume_mount(&resource.name, &resource.mount_point)
            };
            container.volume_mounts.get_or_insert_default().push(mount);
        }
    }
    pod
}

/// Adds a volume `name` for `config_map`, or updates an existing ConfigMap volume of that name.
pub(crate) fn add_config_volume(
    pod: &mut PodSpec,
    name: &str,
    config_map: &str,
    mode: Option<i32>,
) -> Result<(), String> {
    let volumes = pod.volumes.get_or_insert_default();
    match volumes.iter_mut().find(|volume| volume.name == name) {
        Some(Volume {
            config_map: Some(source),
            ..
        }) => source.name = config_map.to_owned(),
        Some(_) => {
            return Err(format!(
                "volume {name:?} must reference ConfigMap {config_map}, but has another source"
            ));
        }
        None => {
            let source = ConfigMapVolumeSource {
                name: config_map.to_owned(),
                default_mode: mode,
                ..Default::default()
            };
            volumes.push(Volume {
                name: name.to_owned(),
                config_map: Some(source),
                ..Default::default()
            });
        }
    }
    Ok(())
}

/// Adds the TLS volume, an `emptyDir` for each mount without a volume, and the replica group's
/// variables.
pub(crate) fn finalize_pod_spec(
    pod: &mut PodSpec,
    component: &ResolvedComponent,
) -> Result<(), String> {
    if component.spec.tls {
        add_tls_volume(pod, component);
    }
    let mut volumes = pod.volumes.take().unwrap_or_default();
    for mount in iter_containers(pod).flat_map(iter_volume_mounts) {
        if volumes.iter().all(|volume| volume.name != mount.name) {
            let empty_dir = Some(EmptyDirVolumeSource::default());
            volumes.push(Volume {
                name: mount.name.clone(),
                empty_dir,
                ..Default::default()
            });
        }
    }
    let mut names = HashSet::new();
    if let Some(duplicate) = volumes.iter().find(|volume| !names.insert(&volume.name)) {
        return Err(format!(
            "duplicate volume name {:?} in the pod spec",
            duplicate.name
        ));
    }
    pod.volumes = into_non_empty(volumes);
    for container in &mut pod.containers {
        add_env_from(container, &component.format_group_env_name(), Some(false));
    }
    iter_containers_mut(pod).try_for_each(deduplicate_ports_and_mounts)
}

/// Server-side apply keys ports by number and protocol, and mounts by path.
fn deduplicate_ports_and_mounts(container: &mut Container) -> Result<(), String> {
    let mut port_keys = HashSet::new();
    if let Some(ports) = &mut container.ports {
        ports.retain(|port| {
            port_keys.insert((
                port.container_port,
                port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            ))
        });
    }
    let mut unique_mounts: Vec<VolumeMount> = Vec::new();
    for mount in container.volume_mounts.take().unwrap_or_default() {
        match unique_mounts
            .iter()
            .find(|existing| existing.mount_path == mount.mount_path)
        {
            None => unique_mounts.push(mount),
            Some(existing) if *existing == mount => {}
            Some(_) => {
                return Err(format!(
                    "container {:?} has conflicting volume mounts at {}",
                    container.name, mount.mount_path
                ));
            }
        }
    }
    container.volume_mounts = into_non_empty(unique_mounts);
    Ok(())
}

fn add_tls_volume(pod: &mut PodSpec, component: &ResolvedComponent) {
    let (name, keys) = match component.spec.get_user_tls_secret() {
        Some(secret_ref) => (
            secret_ref.name.clone(),
            [secret_ref.ca.as_str(), &secret_ref.cert, &secret_ref.key],
        ),
        None => (component.format_tls_secret_name(), TLS_FILES),
    };
    let items = keys.iter().zip(TLS_FILES).map(|(key, path)| KeyToPath {
        key: (*key).into(),
        path: path.into(),
        ..KeyToPath::default()
    });
    let secret = SecretVolumeSource {
        secret_name: Some(name),
        items: Some(items.collect()),
        optional: Some(false),
        ..SecretVolumeSource::default()
    };
    pod.volumes.get_or_insert_default().push(Volume {
        name: "tls".into(),
        secret: Some(secret),
        ..Default::default()
    });
    for container in &mut pod.containers {
        let mount = VolumeMount {
            read_only: Some(true),
            ..build_volume_mount("tls", TLS_DIRECTORY)
        };
        container.volume_mounts.get_or_insert_default().push(mount);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deduplicate_env_preserves_variable_references() {
        let env = deduplicate_env(
            [
                build_literal_env("A", "1"),
                build_literal_env("B", "$(A)"),
                build_literal_env("A", "$(A)2"),
            ]
            .into_iter(),
        );
        assert_eq!(
            env,
            [build_literal_env("B", "1"), build_literal_env("A", "12")]
        );
        let pod_name = build_field_ref_env("A", "metadata.name");
        let env = deduplicate_env(
            [
                pod_name.clone(),
                build_literal_env("B", "$(A)"),
                pod_name.clone(),
            ]
            .into_iter(),
        );
        assert_eq!(env, [pod_name, build_literal_env("B", "$(A)")]);
    }
}
