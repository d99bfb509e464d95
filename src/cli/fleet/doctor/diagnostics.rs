//! The checks of `pennant doctor`. They do no I/O.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::Value;

use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::cluster::{Cluster, SyncMode};
use crate::api::condition::{ReadyReason, ScheduledReason};
use crate::api::decode::get_decode_error;
use crate::api::health::ResourceHealth;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::policy_status::{FindingSeverity, PolicyStatus};
use crate::api::rollout::{RolloutPhase, RolloutStatus};
use crate::api::{self, condition};
use crate::cli::clients::is_lease_active;
use crate::cli::objects::binding_index::{
    BindingIndex, find_reconcile_failure, find_unscheduled_status,
};
use crate::cli::operate::revert::NEWER_WRITE_REMEDY;
use crate::controller::member::token;
use crate::propagation::interpreter::inert;

/// How long after its due time a token renewal is reported as overdue.
const RENEWAL_OVERDUE_DELAY: SignedDuration = SignedDuration::from_mins(2);

#[derive(Default)]
pub(crate) struct DiagnosticInput {
    pub(crate) members: Vec<MemberDiagnosticInput>,
    pub(crate) policies: Vec<Value>,
    pub(crate) rollouts: Vec<Value>,
    /// The hub's CRDs, APIServices, FlowSchemas, webhook configurations and admission policies.
    pub(crate) server_extensions: Vec<Value>,
    /// The group versions whose discovery fails on the hub.
    pub(crate) stale_api_versions: Vec<String>,
    /// The service accounts in the hub's `kube-system`.
    pub(crate) system_accounts: Vec<Value>,
    pub(crate) leases: Vec<Value>,
    pub(crate) binding_index: BindingIndex,
}

impl DiagnosticInput {
    fn find_extension(&self, expected: &Value) -> Option<&Value> {
        self.server_extensions
            .iter()
            .find(|object| object.kind() == expected.kind() && object.name() == expected.name())
    }

    fn is_ordinary_cluster(&self) -> bool {
        self.system_accounts
            .iter()
            .any(|account| account.name() == "deployment-controller")
    }
}

pub(crate) struct MemberDiagnosticInput {
    pub(crate) cluster_object: Value,
    /// The credential Secret, or null if it could not be read.
    pub(crate) secret: Value,
    /// The result of reading the member's `kube-system` UID from this machine.
    pub(crate) cluster_uid: Result<String, String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Diagnostic {
    pub(crate) severity: FindingSeverity,
    pub(crate) subject: String,
    pub(crate) problem: String,
    pub(crate) remedy: String,
}

/// Appends diagnostics about `subject` to `diagnostics`.
struct DiagnosticCollector<'a> {
    subject: String,
    diagnostics: &'a mut Vec<Diagnostic>,
}

impl<'a> DiagnosticCollector<'a> {
    fn new(subject: impl ToString, diagnostics: &'a mut Vec<Diagnostic>) -> Self {
        Self {
            subject: subject.to_string(),
            diagnostics,
        }
    }

    fn add_diagnostic(
        &mut self,
        severity: FindingSeverity,
        problem: impl ToString,
        remedy: impl ToString,
    ) {
        self.diagnostics.push(Diagnostic {
            severity,
            subject: self.subject.clone(),
            problem: problem.to_string(),
            remedy: remedy.to_string(),
        });
    }

    fn add_error(&mut self, problem: impl ToString, remedy: impl ToString) {
        self.add_diagnostic(FindingSeverity::Error, problem, remedy);
    }

    fn add_warning(&mut self, problem: impl ToString, remedy: impl ToString) {
        self.add_diagnostic(FindingSeverity::Warning, problem, remedy);
    }
}

/// Runs every check, and returns the diagnostics with errors first.
pub(crate) fn collect_diagnostics(input: &DiagnosticInput, now: Timestamp) -> Vec<Diagnostic> {
    let mut diagnostics = Vec::new();
    check_hub(
        input,
        now,
        DiagnosticCollector::new("the hub", &mut diagnostics),
    );
    if !input.is_ordinary_cluster() {
        check_server_extensions(input, &mut diagnostics);
    }
    for member in &input.members {
        check_member(
            member,
            now,
            DiagnosticCollector::new(
                format!("member {}", member.cluster_object.name()),
                &mut diagnostics,
            ),
        );
    }
    for object in input.policies.iter().chain(&input.server_extensions) {
        if let Some(error) = get_decode_error(object) {
            DiagnosticCollector::new(object.to_key(), &mut diagnostics).add_error(
                error,
                "Correct or delete the object. The templates that depend on it are suspended.",
            );
        }
    }
    check_policies(&input.policies, &mut diagnostics);
    check_bindings(
        input.binding_index.bindings.iter(),
        &input.binding_index.undecodable_bindings,
        &mut diagnostics,
    );
    check_rollouts(&input.rollouts, &mut diagnostics);
    diagnostics.sort_by_key(|finding| finding.severity);
    diagnostics
}

pub(crate) fn check_policies(policies: &[Value], diagnostics: &mut Vec<Diagnostic>) {
    for object in policies {
        let status: PolicyStatus = api::decode_field(object, "status")
            .map(|(status, _)| status)
            .unwrap_or_default();
        for finding in status
            .findings
            .iter()
            .filter(|finding| finding.severity == FindingSeverity::Error)
        {
            DiagnosticCollector::new(object.to_key(), diagnostics).add_error(
                format!("{}: {}", finding.field, finding.message),
                "Correct the policy. `pennant lint` lists all of its findings.",
            );
        }
    }
}

pub(crate) fn check_leases(leases: &[Value], now: Timestamp, diagnostics: &mut Vec<Diagnostic>) {
    let mut collector = DiagnosticCollector::new("the hub", diagnostics);
    if leases.is_empty() {
        let remedy =
            "Check that `pennant hub` is running. With --leader-elect=false no Lease is expected.";
        collector.add_warning(
            "no controller has acquired the Lease, so every status may be stale",
            remedy,
        );
    } else if !leases.iter().any(|lease| is_lease_active(lease, now)) {
        let remedy = "Start `pennant hub`, or check its log. Workloads on members keep running.";
        collector.add_error(
            "no controller holds the Lease, so nothing is propagated and every status is stale",
            remedy,
        );
    }
}

/// Checks `cluster_object` without its credential. The hub's probe replaces the local one.
pub(crate) fn check_member_status(
    cluster_object: Value,
    now: Timestamp,
    diagnostics: &mut Vec<Diagnostic>,
) {
    let ready = condition::find_status_condition(&cluster_object["status"], condition::READY);
    let is_not_ready = ready.is_some_and(|ready| ready["status"] != "True");
    let collector =
        DiagnosticCollector::new(format!("member {}", cluster_object.name()), diagnostics);
    let input = MemberDiagnosticInput {
        cluster_object,
        secret: Value::Null,
        cluster_uid: if is_not_ready {
            Err(String::new())
        } else {
            Ok(String::new())
        },
    };
    check_member(&input, now, collector);
}

fn check_hub(input: &DiagnosticInput, now: Timestamp, mut collector: DiagnosticCollector<'_>) {
    for expected_crd in api::crd::build_crds() {
        let name = expected_crd.name();
        match input.find_extension(&expected_crd) {
            None => collector.add_error(
                format!("the CRD {name} is missing"),
                "Restart `pennant hub`, which installs it.",
            ),
            Some(installed)
                if expected_crd
                    .labels()
                    .iter()
                    .any(|(key, value)| installed.labels().get(key) != Some(value)) =>
            {
                let remedy = "Run the hub on an API server that Karmada and KubeBlocks do not use.";
                collector.add_error(
                    format!("the CRD {name} was not installed by Pennant"),
                    remedy,
                );
            }
            Some(_) => {}
        }
    }
    check_leases(&input.leases, now, collector.diagnostics);
    if input.is_ordinary_cluster() {
        let remedy = "Run the hub on a dedicated API server, as `pennant init` does.";
        collector.add_warning(
            "the API server belongs to an ordinary cluster, whose controllers run the templates \
             as workloads",
            remedy,
        );
    }
    if input.members.is_empty() {
        collector.add_warning(
            "no members are registered",
            "Run `pennant join NAME --cluster-kubeconfig FILE`.",
        );
    }
}

fn check_server_extensions(input: &DiagnosticInput, diagnostics: &mut Vec<Diagnostic>) {
    let expected = inert::build_mutating_policies(inert::MUTATING_POLICY_VERSIONS[0]);
    if expected
        .iter()
        .any(|(_, object)| input.find_extension(object).is_none())
    {
        DiagnosticCollector::new("the hub", diagnostics).add_warning(
            inert::POLICIES_UNAVAILABLE_MESSAGE,
            "Use Kubernetes 1.36 or later, or enable the feature gate MutatingAdmissionPolicy and \
             the API admissionregistration.k8s.io/v1beta1. Then restart `pennant hub`, which logs \
             any missing RBAC permission.",
        );
    }
    let label = inert::HUB_ONLY_LABEL;
    for object in &input.server_extensions {
        let mut collector = DiagnosticCollector::new(object.to_key(), diagnostics);
        if let Some(effect) = inert::describe_hub_effect(object) {
            collector.add_warning(
                effect,
                format!(
                    "A hub with MutatingAdmissionPolicy disables this object at startup. To keep \
                     it active on the hub, label it {label}=true."
                ),
            );
        } else if inert::is_stale_api_service(object, &input.stale_api_versions) {
            collector.add_error(
                "the APIService was active on the hub and is still in its discovery data, which \
                 blocks namespace deletion",
                "Restart the hub's API server once. For a local fleet, run `pennant up`.",
            );
        } else if inert::is_disabled_admission(object)
            && !input.binding_index.bindings.contains_key(&object.to_key())
        {
            collector.add_warning(
                "the admission configuration is disabled on the hub and is not propagated, so it \
                 is enforced nowhere",
                format!(
                    "Select it with a ClusterPropagationPolicy, or label it {label}=true to \
                     enforce it on the hub."
                ),
            );
        }
    }
}

fn check_member(
    MemberDiagnosticInput {
        cluster_object,
        secret,
        cluster_uid,
    }: &MemberDiagnosticInput,
    now: Timestamp,
    mut collector: DiagnosticCollector<'_>,
) {
    let name = cluster_object.name();
    let cluster = match Cluster::from_object(cluster_object) {
        Ok(cluster) => cluster,
        Err(error) => {
            return collector.add_error(
                error,
                format!("Correct the Cluster with `pennant edit member {name}`."),
            );
        }
    };
    let rejoin_remedy = format!(
        "Run `pennant join {name} --cluster-kubeconfig FILE` again. Workloads are not affected."
    );
    let expires = token::get_expiration_time(secret);
    let ready_condition = condition::find_condition(&cluster.status.conditions, condition::READY)
        .filter(|ready| !ready.is_true());
    if let Some(expired) = expires.filter(|time| *time <= now) {
        collector.add_error(format!("the token expired at {expired}"), &rejoin_remedy);
    } else if let Some(ready_condition) = ready_condition {
        let remedy = match ready_condition.parse_reason() {
            Some(ReadyReason::ControllerRestarting) => {
                "This is a bug in Pennant: report it with the log of the hub.".into()
            }
            _ if cluster.spec.sync_mode == SyncMode::Pull => format!(
                "Read the log of the member's pennant-agent. If its certificate is rejected, run the \
                 command that `pennant token create --cluster-name {name} --print-register-command` \
                 prints. Changes are queued until the agent connects."
            ),
            Some(ReadyReason::CredentialRejected | ReadyReason::CredentialUnusable) => {
                rejoin_remedy.clone()
            }
            Some(ReadyReason::WrongCluster) => {
                format!(
                    "Correct spec.apiEndpoint. If the cluster was rebuilt, unjoin {name} and join \
                     it."
                )
            }
            _ if cluster_uid.is_ok() => "The member is reachable from this machine: check the \
                                         network path from the hub controller."
                .into(),
            _ => format!(
                "Check the API server at {}. Changes are queued until it is reachable.",
                cluster.spec.api_endpoint
            ),
        };
        collector.add_error(
            format!("the cluster is not ready: {}", ready_condition.message),
            remedy,
        );
    } else if let Err(cause) = cluster_uid {
        let remedy = "If the hub can connect to it, only local `get`, `logs`, `exec` and `prune` \
                      are affected.";
        collector.add_warning(
            format!("the cluster is unreachable from this machine: {cause}"),
            remedy,
        );
    } else if cluster.get_readiness().is_none() {
        collector.add_warning(
            "the hub has not probed the cluster yet",
            "Check that `pennant hub` is running.",
        );
    }

    match (expires, token::get_renewal_time(secret)) {
        (Some(expires), Some(renewal_time))
            if expires > now && renewal_time.duration_until(now) > RENEWAL_OVERDUE_DELAY =>
        {
            collector.add_warning(
                format!(
                    "the token was due for renewal at {renewal_time}, and expires at {expires}"
                ),
                format!("The hub's log has the renewal error. {rejoin_remedy}"),
            )
        }
        (None, _) if !secret.is_null() => collector.add_warning(
            "the credential has no expiration time and is never renewed",
            &rejoin_remedy,
        ),
        _ => {}
    }
    if cluster.spec.insecure_skip_tls_verification || cluster.spec.api_endpoint.starts_with("http:")
    {
        let remedy = "Run `pennant join` again with a kubeconfig that has an https server and its \
                      CA certificate.";
        collector.add_warning(
            "the server certificate is not verified, so the token and Secrets can be intercepted",
            remedy,
        );
    }
    if let Some(watching_condition) =
        condition::find_condition(&cluster.status.conditions, condition::WATCHING)
            .filter(|watching| !watching.is_true())
    {
        let remedy = "If RBAC forbids the watch, run `pennant join` again with wider --namespaces \
                      or --kinds.";
        collector.add_error(
            format!("the hub cannot watch {}", watching_condition.message),
            remedy,
        );
    }
    let orphan_counts: Vec<_> = cluster
        .status
        .orphaned_resources
        .iter()
        .map(|kind| format!("{} {}", kind.count, kind.kind))
        .collect();
    if !orphan_counts.is_empty() {
        collector.add_warning(
            format!("orphaned objects: {}", orphan_counts.join(", ")),
            format!("`pennant prune -C {name}` lists them."),
        );
    }
}

/// Adds one diagnostic per member and problem type, since one cause often affects many templates.
pub(crate) fn check_bindings<'a>(
    bindings: impl Iterator<Item = (&'a ObjectKey, &'a ResourceBinding)>,
    undecodable_bindings: &[ObjectKey],
    diagnostics: &mut Vec<Diagnostic>,
) {
    let mut by_problem = BTreeMap::<_, Vec<(&ObjectKey, &str)>>::new();
    for (template, binding) in bindings {
        let unscheduled = find_unscheduled_status(binding).filter(|unscheduled| {
            unscheduled.is_failure && unscheduled.reason != Some(ScheduledReason::Lazy)
        });
        let hub_problems = [
            (
                unscheduled.map(|unscheduled| unscheduled.message),
                "not scheduled",
                "`pennant explain` shows why each member was not selected.",
            ),
            (
                find_reconcile_failure(binding),
                "not reconciled",
                "Check the hub's log, and its permission to list and watch this kind.",
            ),
            (
                binding
                    .status
                    .newer_write_at
                    .map(|_| "a member has a newer write than the hub"),
                "suspended",
                NEWER_WRITE_REMEDY,
            ),
        ];
        for (message, description, remedy) in hub_problems {
            if let Some(message) = message {
                by_problem
                    .entry((
                        "the hub".to_owned(),
                        (FindingSeverity::Error, description, Some(remedy)),
                    ))
                    .or_default()
                    .push((template, message));
            }
        }
        for group in &binding.status.clusters {
            let Some(problem_type) = classify_sync_problem(group.state, group.health) else {
                continue;
            };
            for name in &group.names {
                by_problem
                    .entry((format!("member {name}"), problem_type))
                    .or_default()
                    .push((template, &group.message));
            }
        }
    }
    for ((subject, (severity, description, remedy)), occurrences) in by_problem {
        let (template, message) = occurrences[0];
        let suffix = match occurrences.len() - 1 {
            0 => String::new(),
            other_count => format!(" (and {other_count} more)"),
        };
        let problem = format!("{template}{suffix} is {description}: {message}");
        DiagnosticCollector::new(subject, diagnostics).add_diagnostic(
            severity,
            problem.trim_end_matches([':', ' ']),
            remedy.map_or_else(|| format_inspection_remedy(template), str::to_owned),
        );
    }
    for key in undecodable_bindings {
        DiagnosticCollector::new(key, diagnostics).add_error(
            "the binding cannot be decoded",
            "Delete the binding. The hub recreates it.",
        );
    }
}

/// Reports failed revisions, after which members can be healthy but lack the current templates.
pub(crate) fn check_rollouts(rollouts: &[Value], diagnostics: &mut Vec<Diagnostic>) {
    for object in rollouts {
        let Ok((status, _)) = api::decode_field::<RolloutStatus>(object, "status") else {
            DiagnosticCollector::new(object.to_key(), diagnostics).add_error(
                "status cannot be decoded, so the Rollout's templates are suspended",
                "Correct the status. The hub's log has the decode error.",
            );
            continue;
        };
        let outcome = match status.phase {
            RolloutPhase::RolledBack => "was rolled back",
            RolloutPhase::Halted => "is halted",
            _ => continue,
        };
        DiagnosticCollector::new(object.to_key(), diagnostics).add_warning(
            format!("revision {} {outcome}: {}", status.revision, status.message),
            "Correct the templates, or run `pennant rollout retry`. `pennant rollout status` \
             shows each cluster.",
        );
    }
}

/// Returns the severity, description and remedy for a member object that needs a diagnostic. The
/// remedy is `None` if it depends on the object.
fn classify_sync_problem(
    state: SyncState,
    health: ResourceHealth,
) -> Option<(FindingSeverity, &'static str, Option<&'static str>)> {
    let (description, remedy) = match state {
        SyncState::Failed => (
            "not applied",
            "Correct the template or its overrides, or join again with wider limits if the member \
             forbids the request; the member keeps the last applied version.",
        ),
        SyncState::Conflict => (
            "in conflict",
            "Delete the unmanaged member object, or adopt it with conflictResolution: Overwrite \
             in the policy.",
        ),
        SyncState::DriftLoop => (
            "in a drift loop",
            "Stop the other field manager, or remove the conflicting field from the template.",
        ),
        _ if health == ResourceHealth::Unhealthy => {
            return Some((FindingSeverity::Warning, "unhealthy", None));
        }
        _ => return None,
    };
    Some((FindingSeverity::Error, description, Some(remedy)))
}

/// Names the command that shows why `template` is unhealthy. It is the same for every member, so
/// that the Fleet page can merge their findings.
fn format_inspection_remedy(template: &ObjectKey) -> String {
    let mut arguments = template.name().to_owned();
    if !template.namespace().is_empty() {
        arguments += &format!(" -n {}", template.namespace());
    }
    if api::DATABASE.matches_key(template) {
        format!("`pennant db status {arguments}` shows each pod.")
    } else if api::APPLICATION.matches_key(template) {
        format!("`pennant app status {arguments}` shows each member.")
    } else if api::CLUSTER_APPLICATION.matches_key(template) {
        format!("`pennant app status {arguments} --cluster-scoped` shows each member.")
    } else {
        let kind = template.kind().to_lowercase();
        format!("`pennant describe {kind}/{arguments} -C MEMBER` shows its events.")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn format_diagnostics_after(change: impl FnOnce(&mut DiagnosticInput)) -> Vec<String> {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let object = json!({
            "metadata": {"name": "eu"},
            "spec": {"apiEndpoint": "https://eu"},
            "status": ready,
        });
        let annotations = json!({
            "pennant.dev/token-expires": "2030-01-21T00:00:00Z",
            "pennant.dev/renew-after": "2030-01-01T00:00:00Z",
        });
        let lease = json!({
            "holderIdentity": "a",
            "leaseDurationSeconds": 15,
            "renewTime": "2030-01-01T00:00:00.000000Z",
        });
        let secret = json!({"metadata": {"annotations": annotations}});
        let policies =
            inert::build_mutating_policies(inert::MUTATING_POLICY_VERSIONS[1]).into_iter();
        let mut input = DiagnosticInput {
            members: vec![MemberDiagnosticInput {
                cluster_object: object,
                secret,
                cluster_uid: Ok("id".into()),
            }],
            server_extensions: api::crd::build_crds()
                .into_iter()
                .chain(policies.map(|(_, policy)| policy))
                .collect(),
            leases: vec![json!({"spec": lease})],
            ..DiagnosticInput::default()
        };
        change(&mut input);
        let diagnostics = collect_diagnostics(&input, "2030-01-01T00:00:10Z".parse().unwrap());
        diagnostics
            .iter()
            .map(|finding| {
                format!(
                    "{}: {} {}",
                    finding.severity, finding.problem, finding.remedy
                )
            })
            .collect()
    }

    #[test]
    fn doctor_reports_undecodable_rollout_status() {
        let rollout = json!({"status": {"phase": "Unrecognized"}});
        let diagnostics = format_diagnostics_after(|input| input.rollouts.push(rollout));
        assert!(diagnostics[0].starts_with("error: status cannot be decoded"));
    }

    #[test]
    fn doctor_warns_only_for_failed_revisions() {
        let check_phase = |phase: &str| {
            let status = json!({"phase": phase, "revision": 3, "message": "wave canary failed"});
            format_diagnostics_after(|input| input.rollouts.push(json!({"status": status})))
        };
        assert!(
            check_phase("RolledBack")[0]
                .starts_with("warning: revision 3 was rolled back: wave canary failed")
        );
        assert!(check_phase("Halted")[0].starts_with("warning: revision 3 is halted"));
        for phase in ["Progressing", "Paused", "Complete"] {
            assert_eq!(check_phase(phase), [""; 0]);
        }
    }

    #[test]
    fn doctor_ignores_unscheduled_binding_of_deleted_template() {
        for (reason, expected_count) in [
            ("NoClusterFit", 1),
            ("TemplateDeleted", 0),
            ("Terminated", 0),
        ] {
            let resource = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "a"});
            let spec =
                json!({"resource": resource, "policy": {"kind": "PropagationPolicy", "name": "a"}});
            let status =
                json!({"conditions": [{"type": "Scheduled", "status": "False", "reason": reason}]});
            let object =
                json!({"metadata": {"name": "a-configmap"}, "spec": spec, "status": status});
            let binding = api::binding::ResourceBinding::from_object(&object).unwrap();
            let diagnostics = format_diagnostics_after(|input| {
                input
                    .binding_index
                    .bindings
                    .insert(binding.get_template_key(), binding);
            });
            assert_eq!(diagnostics.len(), expected_count);
        }
    }

    #[test]
    fn doctor_reports_one_diagnostic_per_fault() {
        assert_eq!(format_diagnostics_after(|_| ()), [""; 0]);
        fn backdate_annotation(input: &mut DiagnosticInput, name: &str) {
            input.members[0].secret["metadata"]["annotations"][name] =
                "2029-12-31T00:00:00Z".into();
        }
        fn set_not_ready(input: &mut DiagnosticInput, reason: &str) {
            input.members[0].cluster_object["status"]["conditions"] =
                json!([{"type": "Ready", "status": "False", "reason": reason}]);
        }
        fn add_webhook(input: &mut DiagnosticInput, conditions: Value) {
            let webhooks =
                [json!({"clientConfig": {"service": {}}, "matchConditions": conditions})];
            let api::KnownResource {
                api_version, kind, ..
            } = inert::VALIDATING_WEBHOOKS;
            input
                .server_extensions
                .push(json!({"apiVersion": api_version, "kind": kind, "webhooks": webhooks}));
        }
        fn add_stale_api_service(input: &mut DiagnosticInput) {
            let api::KnownResource {
                api_version, kind, ..
            } = inert::API_SERVICE;
            for name in ["v1.stale.example.com", "v1.current.example.com"] {
                let api_service =
                    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
                input.server_extensions.push(api_service);
            }
            input.stale_api_versions.push("stale.example.com/v1".into());
        }
        type DiagnosticTestCase = (fn(&mut DiagnosticInput), &'static str, &'static str);
        let occurrences: [DiagnosticTestCase; 17] = [
            (
                |input| _ = input.server_extensions.remove(0),
                "error",
                "is missing",
            ),
            (
                |input| _ = input.server_extensions.pop(),
                "warning",
                "also affect the hub",
            ),
            (
                add_stale_api_service,
                "error",
                "Restart the hub's API server",
            ),
            (
                |input| add_webhook(input, json!([])),
                "warning",
                "also called on the hub",
            ),
            (
                |input| add_webhook(input, json!([{"name": "pennant.dev/disabled-on-hub"}])),
                "warning",
                "enforced nowhere",
            ),
            (
                |input| input.server_extensions[0]["metadata"]["labels"] = json!({}),
                "error",
                "was not installed by Pennant",
            ),
            (
                |input| input.leases[0]["spec"]["renewTime"] = "2029-12-31T23:59:00Z".into(),
                "error",
                "Start `pennant hub`",
            ),
            (
                |input| input.leases[0]["spec"]["holderIdentity"] = "".into(),
                "error",
                "no controller holds",
            ),
            (
                |input| input.leases.clear(),
                "warning",
                "--leader-elect=false",
            ),
            (
                |input| {
                    input
                        .system_accounts
                        .push(json!({"metadata": {"name": "deployment-controller"}}))
                },
                "warning",
                "ordinary",
            ),
            (
                |input| backdate_annotation(input, "pennant.dev/token-expires"),
                "error",
                "pennant join eu",
            ),
            (
                |input| backdate_annotation(input, "pennant.dev/renew-after"),
                "warning",
                "due for renewal",
            ),
            (
                |input| input.members[0].secret = json!({}),
                "warning",
                "never renewed",
            ),
            (
                |input| set_not_ready(input, "CredentialRefused"),
                "error",
                "pennant join eu",
            ),
            (
                |input| set_not_ready(input, "ClusterNotReachable"),
                "error",
                "network path from the hub controller",
            ),
            (
                |input| input.members[0].cluster_uid = Err("refused".into()),
                "warning",
                "unreachable from this machine",
            ),
            (
                |input| {
                    input.members[0].cluster_object["spec"]["insecureSkipTLSVerification"] =
                        true.into()
                },
                "warning",
                "intercepted",
            ),
        ];
        for (change, severity, text) in occurrences {
            let diagnostics = format_diagnostics_after(change);
            assert!(
                matches!(&diagnostics[..], [diagnostic] if diagnostic.starts_with(severity) && diagnostic.contains(text)),
                "{text}: {diagnostics:?}"
            );
        }
    }
}
