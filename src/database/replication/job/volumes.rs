//! Jobs that mount the volumes of a stopped pod.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    append_item, build_env_var, build_job, build_pvc_volume, configure_operation_job,
    escape_script, format_job_name_for_id, format_pod_host, get_pod_spec,
};
use crate::api::object::{ObjectExt, as_items};
use crate::database::render::{ActionKind, DEFAULT_CLUSTER_DOMAIN, RoleProbeHandler};
use crate::database::replication::group::ObservedReplicaGroup;

/// The directory on each volume in which `staging.sh` stores the restored and the previous data.
pub(crate) const STAGING_DIRECTORY: &str = ".pennant-restore";
/// The root of each PVC is mounted at `VOLUMES_DIRECTORY/TEMPLATE_NAME`.
const VOLUMES_DIRECTORY: &str = "/pennant/volumes";
const INSPECT_SCRIPT: &str = include_str!("../scripts/inspect.sh");
const STAGING_SCRIPT: &str = include_str!("../scripts/staging.sh");
const PLACEMENT_JOB_TYPE: &str = "placement";
const VOLUME_JOB_TIMEOUT: SignedDuration = SignedDuration::from_hours(6);

/// A Job that runs a script embedded in the operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VolumeJob {
    /// Reports whether the volumes contain data.
    Inspect,
    /// Replaces the data with the staged data.
    Install,
    /// Restores the previous data.
    Revert,
}

impl VolumeJob {
    /// Returns the type as it appears in Job names and labels.
    pub(crate) fn get_type(self) -> &'static str {
        match self {
            Self::Inspect => "inspect",
            Self::Install => "install",
            Self::Revert => "revert",
        }
    }

    /// Returns the Job's name for the operation or inspection `id` and the pod `ordinal`.
    pub(crate) fn get_name(self, group: &ObservedReplicaGroup, id: &str, ordinal: i32) -> String {
        format_job_name_for_id(group, id, self.get_type(), ordinal)
    }

    /// The Job mounts the PVCs of pod `ordinal` whose template names are in `volumes`.
    pub(crate) fn build_job(
        self,
        group: &ObservedReplicaGroup,
        id: &str,
        ordinal: i32,
        volumes: &[&str],
    ) -> Value {
        let (image, command) = match self {
            Self::Inspect => (
                get_probe_image(group),
                build_command(INSPECT_SCRIPT, "/dev/termination-log"),
            ),
            Self::Install | Self::Revert => (
                get_staging_image(group),
                build_command(STAGING_SCRIPT, self.get_type()),
            ),
        };
        let env = [build_env_var("KB_POD_NAME", group.format_pod_name(ordinal))];
        let container =
            json!({"name": self.get_type(), "image": image, "command": command, "env": env});
        let mut job = build_job(
            group,
            &self.get_name(group, id, ordinal),
            self.get_type(),
            container,
            VOLUME_JOB_TIMEOUT,
        );
        configure_operation_job(&mut job, id);
        mount_pvcs(
            &mut job["spec"]["template"]["spec"],
            group,
            ordinal,
            volumes,
        );
        job
    }
}

/// Returns the name of [`build_placement_job`] for the operation `id` and the pod `ordinal`.
pub(crate) fn format_placement_job_name(
    group: &ObservedReplicaGroup,
    id: &str,
    ordinal: i32,
) -> String {
    format_job_name_for_id(group, id, PLACEMENT_JOB_TYPE, ordinal)
}

/// Returns a Job that succeeds if one node can use all of `pvcs`. The scheduler applies the node
/// affinity of each volume, but no container mounts them, so they can be attached to another node.
pub(crate) fn build_placement_job(
    group: &ObservedReplicaGroup,
    id: &str,
    ordinal: i32,
    pvcs: &[&str],
) -> Value {
    let container = json!({
        "name": PLACEMENT_JOB_TYPE,
        "image": get_staging_image(group),
        "command": ["sh", "-c", ":"],
        "env": [build_env_var("KB_POD_NAME", group.format_pod_name(ordinal))],
    });
    let name = format_placement_job_name(group, id, ordinal);
    let mut job = build_job(
        group,
        &name,
        PLACEMENT_JOB_TYPE,
        container,
        VOLUME_JOB_TIMEOUT,
    );
    configure_operation_job(&mut job, id);
    for (index, pvc) in pvcs.iter().enumerate() {
        append_item(
            &mut job["spec"]["template"]["spec"]["volumes"],
            build_pvc_volume(&format!("pennant-placement-{index}"), pvc),
        );
    }
    job
}

fn build_command(script: &str, argument: &str) -> Vec<Value> {
    [
        "sh",
        "-c",
        &escape_script(script),
        "sh",
        VOLUMES_DIRECTORY,
        argument,
    ]
    .map(Value::from)
    .into()
}

/// Returns the image that runs the role probe, which therefore contains `sh`.
fn get_probe_image(group: &ObservedReplicaGroup) -> Value {
    let containers = &group.stateful_set.spec.template.spec.containers;
    let step = match group.spec.probe.as_ref().map(|probe| &probe.handler) {
        Some(RoleProbeHandler::Custom(steps)) => steps.first(),
        _ => None,
    };
    let container = step
        .and_then(|step| {
            containers
                .iter()
                .find(|container| container.name == step.container)
        })
        .or(containers.first());
    json!(container.and_then(|container| container.image.as_ref()))
}

/// Returns the backup command's image, which must contain `sh`.
fn get_staging_image(group: &ObservedReplicaGroup) -> Value {
    group
        .spec
        .actions
        .get(&ActionKind::Backup)
        .map_or_else(|| get_probe_image(group), |action| json!(action.image))
}

fn mount_pvcs(pod_spec: &mut Value, group: &ObservedReplicaGroup, ordinal: i32, volumes: &[&str]) {
    for volume in volumes {
        append_item(
            &mut pod_spec["volumes"],
            build_pvc_volume(volume, &group.format_pvc_name(volume, ordinal)),
        );
        let mount = json!({"name": volume, "mountPath": format!("{VOLUMES_DIRECTORY}/{volume}")});
        append_item(&mut pod_spec["containers"][0]["volumeMounts"], mount);
    }
}

/// Modifies the `pod_spec` of a restore Job to resolve the host name of the stopped pod `ordinal`,
/// and to mount a staging directory instead of each of its volumes.
pub(crate) fn stage_restore(pod_spec: &mut Value, group: &ObservedReplicaGroup, ordinal: i32) {
    let volumes: Vec<_> = group
        .spec
        .volumes
        .iter()
        .map(|volume| volume.name.as_str())
        .collect();
    mount_pvcs(pod_spec, group, ordinal, &volumes);
    let image = get_staging_image(group);
    let mut init_container = pod_spec["containers"][0].clone();
    init_container["name"] = "prepare".into();
    init_container["image"] = image.clone();
    init_container["command"] = build_command(STAGING_SCRIPT, "prepare").into();
    pod_spec["initContainers"] = json!([init_container]);

    let container = &mut pod_spec["containers"][0];
    // A different image may lack `sh`.
    if container["image"] == image {
        let mut command = build_command(STAGING_SCRIPT, "run");
        command.extend_from_slice(as_items(&container["command"]));
        container["command"] = command.into();
    }
    let mounts = as_items(&get_pod_spec(group)["containers"][0]["volumeMounts"]);
    let is_pvc_mount = |mount: &&Value| {
        mount["name"]
            .as_str()
            .is_some_and(|name| group.has_pvc_template(name))
    };
    for mount in mounts.iter().filter(is_pvc_mount) {
        let field = if mount["subPathExpr"].is_string() {
            "subPathExpr"
        } else {
            "subPath"
        };
        let sub_path = format!(
            "{STAGING_DIRECTORY}/new/{}",
            mount[field].as_str().unwrap_or_default()
        );
        let mut mount = mount.clone();
        mount[field] = sub_path.trim_end_matches('/').into();
        append_item(&mut container["volumeMounts"], mount);
    }

    // A stopped pod has no DNS record, and etcd's restore fails unless its own host name resolves.
    let name = format_pod_host(group, &group.format_pod_name(ordinal));
    let service_host = format!("{name}.{}.svc", group.stateful_set_json.namespace());
    let domain = group
        .spec
        .cluster_domain
        .as_deref()
        .unwrap_or(DEFAULT_CLUSTER_DOMAIN);
    let host_names = [format!("{service_host}.{domain}"), service_host, name];
    pod_spec["hostAliases"] = json!([{"ip": "127.0.0.1", "hostnames": host_names}]);
}
