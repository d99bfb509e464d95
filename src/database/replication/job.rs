//! Builds Jobs. Each inherits the environment, mounted scripts, ServiceAccount and security context
//! of the database's main container. These are copied as JSON, which preserves unknown fields.

mod postgresql;
mod volumes;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::ResourceRequirements;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::volumes::{
    STAGING_DIRECTORY, VolumeJob, build_placement_job, format_placement_job_name,
};
use super::group::ObservedReplicaGroup;
use super::labels;
use super::state::{ActionJob, ActionTrigger, OperationRequest};
use crate::api::object::{as_items, compute_digest};
use crate::database::render::labels::{COMPONENT_DEFINITION, DEFINITION, INSTANCE};
use crate::database::render::{
    ActionKind, SwitchoverCommand, WorkloadType, derive_auxiliary_resources,
};

const MAX_JOB_NAME_LENGTH: usize = 63;
const SWITCHOVER_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
const MEMBERSHIP_TIMEOUT: SignedDuration = SignedDuration::from_hours(6);
const BACKUP_DIRECTORY: &str = "/backup";
const BACKUP_VOLUME: &str = "pennant-backup";
/// Fails unless the backup command wrote a non-empty file.
const VERIFY_BACKUP_SCRIPT: &str = r#"for file in "$0"/*; do [ "$file" != "$0/lost+found" ] && [ -s "$file" ] && exit; done; exit 1"#;

fn get_pod_spec(group: &ObservedReplicaGroup) -> &Value {
    &group.stateful_set_json["spec"]["template"]["spec"]
}

/// Returns `action` as it appears in Job names and labels.
pub(crate) fn format_job_type(action: ActionKind) -> String {
    json!(action).as_str().unwrap_or_default().to_owned()
}

/// Shortens the group's name if necessary, since a Job's name is also a label value.
pub(crate) fn format_job_name(group: &ObservedReplicaGroup, infix: &str, job_type: &str) -> String {
    let suffix = format!("-{infix}-{job_type}");
    if group.name().len() + suffix.len() <= MAX_JOB_NAME_LENGTH {
        return format!("{}{suffix}", group.name());
    }
    let prefix: String = group
        .name()
        .chars()
        .take(MAX_JOB_NAME_LENGTH.saturating_sub(suffix.len() + 6))
        .collect();
    format!("{prefix}{}{suffix}", &compute_digest(group.name())[..6])
}

fn build_env_var(name: &str, value: impl Into<String>) -> Value {
    json!({"name": name, "value": value.into()})
}

fn format_pod_host(group: &ObservedReplicaGroup, pod: &str) -> String {
    format!("{pod}.{}-headless", group.name())
}

/// Returns `None` if the definition lacks the action.
pub(crate) fn build_action_job(
    group: &ObservedReplicaGroup,
    action_job: &ActionJob,
) -> Option<Value> {
    let target = action_job
        .target_ordinal
        .map(|ordinal| group.format_pod_name(ordinal));
    let timeout = if action_job.action == ActionKind::Switchover {
        SWITCHOVER_TIMEOUT
    } else {
        MEMBERSHIP_TIMEOUT
    };
    let mut job = match build_action_container(
        group,
        action_job.action,
        &action_job.leader,
        target.as_deref(),
    ) {
        None if action_job.action == ActionKind::Switchover => {
            let spec = &group.spec;
            let switchover = if target.is_some() {
                &spec.switchover_with_candidate
            } else {
                &spec.switchover_without_candidate
            };
            let container = build_switchover_container(
                group,
                switchover.as_ref()?,
                &action_job.leader,
                target.as_deref(),
            );
            let mut job = build_job(
                group,
                &action_job.job_name,
                &format_job_type(action_job.action),
                container,
                timeout,
            );
            // A `switchoverSpec` command is not idempotent, so it is not retried.
            job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
            job["spec"]["backoffLimit"] = 0.into();
            job["metadata"]["labels"]["kubeblocks.io/switchover-job"] = "kb-switchover-job".into();
            job
        }
        container => build_job(
            group,
            &action_job.job_name,
            &format_job_type(action_job.action),
            container?,
            timeout,
        ),
    };
    let scenario = if action_job.trigger == ActionTrigger::Update {
        "pod-update"
    } else {
        "membership-reconfiguration"
    };
    job["metadata"]["labels"][labels::JOB_SCENARIO] = scenario.into();
    Some(job)
}

fn build_action_container(
    group: &ObservedReplicaGroup,
    kind: ActionKind,
    leader: &str,
    target: Option<&str>,
) -> Option<Value> {
    let action = group.spec.actions.get(&kind)?;
    let mut env = vec![
        build_env_var("KB_RSM_LEADER_HOST", format_pod_host(group, leader)),
        build_env_var("KB_RSM_SERVICE_PORT", group.spec.service_port.to_string()),
        build_env_var(
            "KB_RSM_TARGET_HOST",
            format_pod_host(group, target.unwrap_or(leader)),
        ),
    ];
    if let Some(secret) = &group.spec.credential {
        for (name, key) in [
            ("KB_RSM_USERNAME", "username"),
            ("KB_RSM_PASSWORD", "password"),
        ] {
            let reference = json!({"name": secret, "key": key, "optional": true});
            env.push(json!({"name": name, "valueFrom": {"secretKeyRef": reference}}));
        }
    }
    Some(json!({
        "name": format_job_type(kind),
        "image": action.image,
        "command": action.command,
        "env": env,
    }))
}

fn build_switchover_container(
    group: &ObservedReplicaGroup,
    switchover: &SwitchoverCommand,
    leader: &str,
    candidate: Option<&str>,
) -> Value {
    let is_consensus = group.spec.workload_type == WorkloadType::Consensus;
    let prefix = if is_consensus {
        "KB_CONSENSUS_LEADER_POD"
    } else {
        "KB_REPLICATION_PRIMARY_POD"
    };
    let instance = group
        .instances
        .iter()
        .find(|instance| instance.name() == leader);
    let address = instance.map_or("", |instance| &instance.pod.status.pod_ip);
    let leader_variables = [
        ("IP", address.to_owned()),
        ("NAME", leader.to_owned()),
        ("FQDN", format_pod_host(group, leader)),
    ];
    let mut env: Vec<_> = switchover
        .env
        .iter()
        .map(|variable| json!(variable))
        .collect();
    env.extend(
        leader_variables.map(|(suffix, value)| build_env_var(&format!("{prefix}_{suffix}"), value)),
    );
    if let Some(candidate) = candidate {
        env.push(build_env_var("KB_SWITCHOVER_CANDIDATE_NAME", candidate));
        env.push(build_env_var(
            "KB_SWITCHOVER_CANDIDATE_FQDN",
            format_pod_host(group, candidate),
        ));
    }
    let SwitchoverCommand {
        image,
        command,
        args,
        ..
    } = switchover;
    json!({
        "name": "kb-switchover-job-container",
        "image": image,
        "command": command,
        "args": args,
        "env": env,
    })
}

/// Returns a Job that runs `container`, with the inherited fields of the main container added.
fn build_job(
    group: &ObservedReplicaGroup,
    name: &str,
    job_type: &str,
    mut container: Value,
    timeout: SignedDuration,
) -> Value {
    let pod_spec = get_pod_spec(group);
    let template_labels = &group.stateful_set_json["spec"]["template"]["metadata"]["labels"];
    let main_container = &pod_spec["containers"][0];
    let own_env = as_items(&container["env"]).to_vec();
    let inherited = as_items(&main_container["env"]).iter().filter(|variable| {
        own_env
            .iter()
            .all(|own_variable| own_variable["name"] != variable["name"])
    });
    // A `resourceFieldRef` would name a container that the Job's pod lacks.
    let inherited =
        inherited.filter(|variable| variable["valueFrom"]["resourceFieldRef"].is_null());
    container["env"] = own_env.iter().chain(inherited).cloned().collect();
    for field in ["envFrom", "securityContext"] {
        container[field] = main_container[field].clone();
    }
    let main_resources =
        ResourceRequirements::deserialize(&main_container["resources"]).unwrap_or_default();
    container["resources"] = json!(derive_auxiliary_resources(&main_resources));
    container["imagePullPolicy"] = "IfNotPresent".into();
    let is_config_map_or_secret =
        |volume: &&Value| volume["configMap"].is_object() || volume["secret"].is_object();
    let volumes: Vec<_> = as_items(&pod_spec["volumes"])
        .iter()
        .filter(is_config_map_or_secret)
        .collect();
    let mounts = as_items(&main_container["volumeMounts"]).iter();
    container["volumeMounts"] = mounts
        .filter(|mount| volumes.iter().any(|volume| volume["name"] == mount["name"]))
        .cloned()
        .collect();

    let mut spec =
        json!({"restartPolicy": "OnFailure", "containers": [container], "volumes": volumes});
    for field in [
        "serviceAccountName",
        "automountServiceAccountToken",
        "imagePullSecrets",
        "securityContext",
        "tolerations",
        "nodeSelector",
        "enableServiceLinks",
    ] {
        spec[field] = pod_spec[field].clone();
    }
    spec["affinity"] = json!({"nodeAffinity": pod_spec["affinity"]["nodeAffinity"]});

    let mut job_labels = group.stateful_set_json["spec"]["selector"]["matchLabels"].clone();
    job_labels[COMPONENT_DEFINITION] = template_labels[COMPONENT_DEFINITION].clone();
    job_labels[labels::JOB_TYPE] = job_type.into();
    job_labels[labels::JOB_HANDLED] = "false".into();
    // With the component label, Services and the PodDisruptionBudget would select the Job's pod.
    let pod_labels = json!({
        DEFINITION: template_labels[DEFINITION],
        INSTANCE: template_labels[INSTANCE],
        labels::JOB_TYPE: job_type,
    });
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "name": group.name(),
        "uid": group.stateful_set.metadata.uid,
        "controller": true,
    });
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": job_labels, "ownerReferences": [owner]},
        "spec": {
            "suspend": false,
            "backoffLimit": 3,
            "activeDeadlineSeconds": timeout.as_secs(),
            "template": {"metadata": {"labels": pod_labels}, "spec": spec},
        },
    })
}

/// Returns the name of the Job that runs `action` for `request` on the pod `ordinal`.
pub(crate) fn format_operation_job_name(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    action: ActionKind,
    ordinal: i32,
) -> String {
    format_job_name_for_id(group, &request.id, &format_job_type(action), ordinal)
}

fn format_job_name_for_id(
    group: &ObservedReplicaGroup,
    id: &str,
    job_type: &str,
    ordinal: i32,
) -> String {
    format_job_name(
        group,
        &format!("{}-{ordinal}", &compute_digest(id)[..6]),
        job_type,
    )
}

/// Annotates `job` with the operation `id`. `restartPolicy: Never` retains a failed pod's log.
fn configure_operation_job(job: &mut Value, id: &str) {
    job["metadata"]["annotations"] = json!({labels::OPERATION: id});
    job["spec"]["backoffLimit"] = 1.into();
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
}

/// Prevents the kubelet from expanding `$(NAME)` and `$$` when `script` is part of a command.
fn escape_script(script: &str) -> String {
    script.replace('$', "$$")
}

/// Returns a backup or restore Job that mounts `pvc`. With `offline_ordinal`, the Job also mounts
/// the volumes of that stopped pod.
pub(crate) fn build_backup_job(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    action: ActionKind,
    pvc: &str,
    offline_ordinal: Option<i32>,
) -> Option<Value> {
    let stopped_pod = offline_ordinal.map(|ordinal| group.format_pod_name(ordinal));
    let leader = group.get_last_leader();
    let mut container = build_action_container(group, action, &leader, stopped_pod.as_deref())?;
    append_item(
        &mut container["env"],
        build_env_var("KB_BACKUP_DIR", BACKUP_DIRECTORY),
    );
    if let Some(pod_name) = &stopped_pod {
        append_item(
            &mut container["env"],
            build_env_var("KB_POD_NAME", pod_name),
        );
    }
    let timeout = request
        .deadline
        .duration_since(group.now)
        .max(SignedDuration::from_secs(1));
    let mut job = build_job(
        group,
        &format_operation_job_name(group, request, action, offline_ordinal.unwrap_or(0)),
        &format_job_type(action),
        container,
        timeout,
    );
    configure_operation_job(&mut job, &request.id);

    let pod_spec = &mut job["spec"]["template"]["spec"];
    append_item(
        &mut pod_spec["volumes"],
        build_pvc_volume(BACKUP_VOLUME, pvc),
    );
    let mount = json!({
        "name": BACKUP_VOLUME,
        "mountPath": BACKUP_DIRECTORY,
        "readOnly": action == ActionKind::Restore,
    });
    append_item(&mut pod_spec["containers"][0]["volumeMounts"], mount);
    if let Some(ordinal) = offline_ordinal {
        volumes::stage_restore(pod_spec, group, ordinal);
    } else if action == ActionKind::Restore {
        postgresql::replace_unsafe_restore(group, &mut pod_spec["containers"][0]["command"]);
    }
    if action == ActionKind::Backup {
        pod_spec["initContainers"] = pod_spec["containers"].clone();
        pod_spec["containers"][0]["name"] = "verify".into();
        pod_spec["containers"][0]["command"] =
            json!(["sh", "-c", VERIFY_BACKUP_SCRIPT, BACKUP_DIRECTORY]);
    }
    Some(job)
}

fn build_pvc_volume(name: &str, pvc: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": pvc}})
}

fn append_item(list: &mut Value, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.push(item);
    }
}
