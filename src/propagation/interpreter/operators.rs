//! Built-in rules for the kinds of common operators, where the conventions of `status/custom.rs` do
//! not suffice.

mod workloads;

use serde_json::Value;

pub(crate) use self::workloads::list_operator_pod_sets;
use super::dependencies::list_pod_dependencies;
use super::{DependentObjectRef, get_group_and_kind};
use crate::api::condition::find_status_condition;
use crate::api::health::{ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectExt, as_items};

const FLUX_SOURCES: &str = "source.toolkit.fluxcd.io";
const GATEWAY_API: &str = "gateway.networking.k8s.io";
const PROMETHEUS: &str = "monitoring.coreos.com";
const CLOUD_NATIVE_PG: &str = "postgresql.cnpg.io";
/// Only objects of KubeBlocks v1 reach a member; the hub expands those of v1alpha1.
const KUBEBLOCKS: &str = "apps.kubeblocks.io";

/// A path below `spec`, and the kind that it refers to unless the reference has its own. A list on
/// the path stands for each item. The path ends at a name, or at a map with a `name`.
type ReferenceRule = (&'static str, &'static str);

fn get_reference_rules(group_and_kind: (&str, &str)) -> &'static [ReferenceRule] {
    match group_and_kind {
        ("argoproj.io", "Rollout") => &[
            ("workloadRef", "Deployment"),
            ("strategy.blueGreen.activeService", "Service"),
            ("strategy.blueGreen.previewService", "Service"),
            (
                "strategy.blueGreen.prePromotionAnalysis.templates.templateName",
                "AnalysisTemplate",
            ),
            (
                "strategy.blueGreen.postPromotionAnalysis.templates.templateName",
                "AnalysisTemplate",
            ),
            ("strategy.canary.stableService", "Service"),
            ("strategy.canary.canaryService", "Service"),
            (
                "strategy.canary.analysis.templates.templateName",
                "AnalysisTemplate",
            ),
            (
                "strategy.canary.steps.analysis.templates.templateName",
                "AnalysisTemplate",
            ),
        ],
        (FLUX_SOURCES, _) => &[
            ("secretRef", "Secret"),
            ("certSecretRef", "Secret"),
            ("proxySecretRef", "Secret"),
            ("verify.secretRef", "Secret"),
            ("serviceAccountName", "ServiceAccount"),
            ("sourceRef", "HelmRepository"),
        ],
        ("kustomize.toolkit.fluxcd.io", "Kustomization") => &[
            ("sourceRef", "GitRepository"),
            ("decryption.secretRef", "Secret"),
            ("kubeConfig.secretRef", "Secret"),
            ("postBuild.substituteFrom", "ConfigMap"),
            ("serviceAccountName", "ServiceAccount"),
        ],
        ("helm.toolkit.fluxcd.io", "HelmRelease") => &[
            ("chart.spec.sourceRef", "HelmRepository"),
            ("chart.spec.verify.secretRef", "Secret"),
            ("chartRef", "OCIRepository"),
            ("valuesFrom", "ConfigMap"),
            ("kubeConfig.secretRef", "Secret"),
            ("serviceAccountName", "ServiceAccount"),
        ],
        ("cert-manager.io", "Certificate") => &[
            ("issuerRef", "Issuer"),
            ("keystores.jks.passwordSecretRef", "Secret"),
            ("keystores.pkcs12.passwordSecretRef", "Secret"),
        ],
        ("cert-manager.io", "Issuer") => &[
            ("ca.secretName", "Secret"),
            ("vault.auth.tokenSecretRef", "Secret"),
            ("vault.auth.appRole.secretRef", "Secret"),
            ("acme.externalAccountBinding.keySecretRef", "Secret"),
            ("acme.solvers.dns01.cloudflare.apiTokenSecretRef", "Secret"),
            ("acme.solvers.dns01.cloudflare.apiKeySecretRef", "Secret"),
            ("acme.solvers.dns01.digitalocean.tokenSecretRef", "Secret"),
            ("acme.solvers.dns01.route53.accessKeyIDSecretRef", "Secret"),
            (
                "acme.solvers.dns01.route53.secretAccessKeySecretRef",
                "Secret",
            ),
            (
                "acme.solvers.dns01.cloudDNS.serviceAccountSecretRef",
                "Secret",
            ),
            (
                "acme.solvers.dns01.azureDNS.clientSecretSecretRef",
                "Secret",
            ),
        ],
        (PROMETHEUS, "Prometheus" | "PrometheusAgent" | "Alertmanager" | "ThanosRuler") => &[
            ("secrets", "Secret"),
            ("configMaps", "ConfigMap"),
            ("configSecret", "Secret"),
            ("additionalScrapeConfigs", "Secret"),
            ("remoteWrite.basicAuth.username", "Secret"),
            ("remoteWrite.basicAuth.password", "Secret"),
            ("remoteWrite.authorization.credentials", "Secret"),
            ("thanos.objectStorageConfig", "Secret"),
            ("imagePullSecrets", "Secret"),
            ("serviceAccountName", "ServiceAccount"),
        ],
        (PROMETHEUS, "ServiceMonitor") => &[
            ("endpoints.authorization.credentials", "Secret"),
            ("endpoints.basicAuth.username", "Secret"),
            ("endpoints.basicAuth.password", "Secret"),
            ("endpoints.bearerTokenSecret", "Secret"),
            ("endpoints.tlsConfig.ca.secret", "Secret"),
            ("endpoints.tlsConfig.cert.secret", "Secret"),
            ("endpoints.tlsConfig.keySecret", "Secret"),
            ("endpoints.tlsConfig.ca.configMap", "ConfigMap"),
        ],
        (PROMETHEUS, "PodMonitor") => &[
            ("podMetricsEndpoints.authorization.credentials", "Secret"),
            ("podMetricsEndpoints.basicAuth.username", "Secret"),
            ("podMetricsEndpoints.basicAuth.password", "Secret"),
            ("podMetricsEndpoints.bearerTokenSecret", "Secret"),
            ("podMetricsEndpoints.tlsConfig.ca.secret", "Secret"),
            ("podMetricsEndpoints.tlsConfig.cert.secret", "Secret"),
            ("podMetricsEndpoints.tlsConfig.keySecret", "Secret"),
            ("podMetricsEndpoints.tlsConfig.ca.configMap", "ConfigMap"),
        ],
        (GATEWAY_API, "Gateway") => &[("listeners.tls.certificateRefs", "Secret")],
        (GATEWAY_API, "HTTPRoute" | "GRPCRoute" | "TLSRoute" | "TCPRoute" | "UDPRoute") => {
            &[("rules.backendRefs", "Service")]
        }
        ("keda.sh", "ScaledObject" | "ScaledJob") => {
            &[("triggers.authenticationRef", "TriggerAuthentication")]
        }
        ("keda.sh", "TriggerAuthentication") => &[
            ("secretTargetRef", "Secret"),
            ("configMapTargetRef", "ConfigMap"),
        ],
        (CLOUD_NATIVE_PG, "Cluster") => &[
            ("superuserSecret", "Secret"),
            ("imagePullSecrets", "Secret"),
            ("bootstrap.initdb.secret", "Secret"),
            ("bootstrap.recovery.secret", "Secret"),
            ("managed.roles.passwordSecret", "Secret"),
            ("certificates.serverTLSSecret", "Secret"),
            ("certificates.serverCASecret", "Secret"),
            ("certificates.clientCASecret", "Secret"),
            ("certificates.replicationTLSSecret", "Secret"),
            (
                "backup.barmanObjectStore.s3Credentials.accessKeyId",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.s3Credentials.secretAccessKey",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.googleCredentials.applicationCredentials",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.azureCredentials.connectionString",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.azureCredentials.storageAccount",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.azureCredentials.storageKey",
                "Secret",
            ),
            (
                "backup.barmanObjectStore.azureCredentials.storageSasToken",
                "Secret",
            ),
            ("externalClusters.password", "Secret"),
            ("monitoring.customQueriesConfigMap", "ConfigMap"),
        ],
        _ => &[],
    }
}

/// The `apiVersion` of a namespaced kind that a reference can name.
fn get_api_version(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "Secret" | "ConfigMap" | "Service" | "ServiceAccount" => "v1",
        "Deployment" => "apps/v1",
        "AnalysisTemplate" => "argoproj.io/v1alpha1",
        "GitRepository" | "HelmRepository" | "OCIRepository" | "Bucket" | "HelmChart" => {
            "source.toolkit.fluxcd.io/v1"
        }
        "Issuer" => "cert-manager.io/v1",
        "TriggerAuthentication" => "keda.sh/v1alpha1",
        _ => return None,
    })
}

fn collect_values<'a>(node: &'a Value, path: &str, values: &mut Vec<&'a Value>) {
    match node {
        Value::Null => {}
        Value::Array(items) => items
            .iter()
            .for_each(|item| collect_values(item, path, values)),
        _ if path.is_empty() => values.push(node),
        _ => {
            let (field, rest) = path.split_once('.').unwrap_or((path, ""));
            collect_values(&node[field], rest, values);
        }
    }
}

/// Whether [`list_operator_dependencies`] can return any for an object of this kind.
pub(super) fn has_operator_references(group: &str, kind: &str) -> bool {
    !get_reference_rules((group, kind)).is_empty()
}

/// The objects in its own namespace that `object` refers to, sorted by kind and name.
pub(super) fn list_operator_dependencies(object: &Value) -> Vec<DependentObjectRef> {
    let namespace = object.namespace();
    let spec = &object["spec"];
    // A ScaledJob has its pod template in a Job's spec.
    let pod_template = &spec.get("jobTargetRef").unwrap_or(spec)["template"];
    let mut dependencies = list_pod_dependencies(&pod_template["spec"], namespace);
    for (path, default_kind) in get_reference_rules(get_group_and_kind(object)) {
        let mut references = Vec::new();
        collect_values(spec, path, &mut references);
        dependencies.extend(references.into_iter().filter_map(|reference| {
            let kind = reference["kind"].as_str().unwrap_or(default_kind);
            let api_version = get_api_version(kind)?;
            let name = reference
                .as_str()
                .or(reference["name"].as_str())
                .filter(|name| !name.is_empty())?;
            let is_local = reference["namespace"]
                .as_str()
                .is_none_or(|other| other == namespace);
            let is_same_group = reference["group"]
                .as_str()
                .is_none_or(|group| api_version.starts_with(group));
            (is_local && is_same_group && (kind, name) != ("ServiceAccount", "default")).then(
                || DependentObjectRef {
                    api_version: api_version.to_owned(),
                    kind: kind.to_owned(),
                    namespace: namespace.to_owned(),
                    name: name.to_owned(),
                    label_selector: None,
                },
            )
        }));
    }
    dependencies.sort_by(|a, b| (&a.kind, &a.name).cmp(&(&b.kind, &b.name)));
    dependencies.dedup();
    dependencies
}

/// Corrects `observed`, which the conventions gave for `live`.
pub(super) fn refine_operator_status(live: &Value, observed: &mut ObservedStatus) {
    let (spec, status) = (&live["spec"], &live["status"]);
    let is_true = |type_| {
        find_status_condition(status, type_).is_some_and(|condition| condition["status"] == "True")
    };
    let is_healthy = match get_group_and_kind(live) {
        // Their CRDs declare a status that the operator need not write.
        (
            PROMETHEUS,
            "ServiceMonitor" | "PodMonitor" | "Probe" | "PrometheusRule" | "ScrapeConfig"
            | "AlertmanagerConfig",
        )
        | ("keda.sh", "TriggerAuthentication" | "ClusterTriggerAuthentication")
        | (CLOUD_NATIVE_PG, "ScheduledBackup") => {
            let conditions = as_items(&status["bindings"])
                .iter()
                .flat_map(|binding| as_items(&binding["conditions"]));
            conditions
                .into_iter()
                .all(|condition| condition["status"] != "False")
        }
        (FLUX_SOURCES, "HelmRepository") if spec["type"] == "oci" => true,
        // The hub implements this API, so no controller on the member need write a status.
        ("multicluster.x-k8s.io", "ServiceExport" | "ServiceImport") => {
            let is_failing = |condition: &Value| match condition["type"].as_str() {
                Some("Valid" | "Ready") => condition["status"] == "False",
                Some("Conflict") => condition["status"] == "True",
                _ => false,
            };
            !as_items(&status["conditions"]).iter().any(is_failing)
        }
        // The hub cannot have this CRD, which would tell that a status is required.
        (KUBEBLOCKS, "Cluster") if status.is_null() => {
            observed.health = ResourceHealth::Unknown;
            return;
        }
        _ if status.is_null() => return,
        // A canary that is paused or progressing is still Available.
        ("argoproj.io", "Rollout") => status["phase"] == "Healthy",
        (PROMETHEUS, _) => is_true("Available") && is_true("Reconciled"),
        ("keda.sh", "ScaledObject" | "ScaledJob") => is_true("Ready") && !is_true("Fallback"),
        (CLOUD_NATIVE_PG, "Cluster") => {
            is_true("Ready")
                && status["phase"] == "Cluster in healthy state"
                && status["readyInstances"] == spec["instances"]
        }
        (CLOUD_NATIVE_PG, "Database" | "Publication" | "Subscription") => status["applied"] == true,
        (CLOUD_NATIVE_PG, "Backup") => status["phase"] == "completed",
        (KUBEBLOCKS, "Cluster") => matches!(status["phase"].as_str(), Some("Running" | "Stopped")),
        (KUBEBLOCKS, kind) if kind.ends_with("Definition") || kind == "ComponentVersion" => {
            status["phase"] == "Available"
        }
        ("operations.kubeblocks.io", "OpsRequest") => status["phase"] == "Succeed",
        _ => return,
    };
    observed.health = ResourceHealth::from(is_healthy && observed.is_generation_observed);
    observed.health_error = None;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::parse_yaml;
    use crate::propagation::interpreter::InterpreterRegistry;

    fn parse_object(api_version: &str, kind: &str, fields: &str) -> Value {
        let metadata = "{name: a, namespace: shop, generation: 2}";
        parse_yaml(&format!(
            "{{apiVersion: {api_version}, kind: {kind}, metadata: {metadata}, {fields}}}"
        ))
        .unwrap()
    }

    #[test]
    fn dependencies_stay_in_the_namespace() {
        for (api_version, kind, spec, expected) in [
            (
                "helm.toolkit.fluxcd.io/v2",
                "HelmRelease",
                "{chart: {spec: {sourceRef: {kind: GitRepository, name: g}}}, valuesFrom: [{kind: Secret, name: s}]}",
                "GitRepository/g Secret/s",
            ),
            (
                "gateway.networking.k8s.io/v1",
                "HTTPRoute",
                "{rules: [{backendRefs: [{name: a, group: ''}, {name: b, namespace: other}, {name: c, group: example.com}]}]}",
                "Service/a",
            ),
            (
                "cert-manager.io/v1",
                "Certificate",
                "{secretName: out, issuerRef: {kind: ClusterIssuer, name: i}}",
                "",
            ),
            (
                "argoproj.io/v1alpha1",
                "Rollout",
                "{template: {spec: {serviceAccountName: sa}}, strategy: {canary: {stableService: s, \
                 steps: [{pause: {}}, {analysis: {templates: [{templateName: t}]}}]}}}",
                "AnalysisTemplate/t Service/s ServiceAccount/sa",
            ),
            (
                "keda.sh/v1alpha1",
                "ScaledJob",
                "{jobTargetRef: {template: {spec: {serviceAccountName: sa}}}}",
                "ServiceAccount/sa",
            ),
            (
                "monitoring.coreos.com/v1",
                "Prometheus",
                "{secrets: [x, x], configMaps: [m]}",
                "ConfigMap/m Secret/x",
            ),
        ] {
            let object = parse_object(api_version, kind, &format!("spec: {spec}"));
            let dependencies = InterpreterRegistry::default()
                .get_dependencies(&object)
                .unwrap();
            let names: Vec<_> = dependencies
                .iter()
                .map(|object| format!("{}/{}", object.kind, object.name))
                .collect();
            assert_eq!(names.join(" "), expected);
        }
    }

    #[test]
    fn missing_status_is_unknown_for_a_database_and_healthy_for_an_export() {
        for (api_version, kind, expected) in [
            ("apps.kubeblocks.io/v1", "Cluster", ResourceHealth::Unknown),
            (
                "multicluster.x-k8s.io/v1alpha1",
                "ServiceExport",
                ResourceHealth::Healthy,
            ),
        ] {
            let object = parse_object(api_version, kind, "spec: {}");
            assert_eq!(
                InterpreterRegistry::default()
                    .observe_status(&object)
                    .health,
                expected
            );
        }
    }

    #[test]
    fn health_follows_each_operators_status() {
        let available = "conditions: [{type: Available, status: 'True'}]";
        let ready = "conditions: [{type: Ready, status: 'True'}], phase: Cluster in healthy state";
        for (api_version, kind, status, expected) in [
            (
                "argoproj.io/v1alpha1",
                "Rollout",
                format!("phase: Healthy, observedGeneration: '2', {available}"),
                true,
            ),
            (
                "argoproj.io/v1alpha1",
                "Rollout",
                format!("phase: Healthy, observedGeneration: '1', {available}"),
                false,
            ),
            (
                "argoproj.io/v1alpha1",
                "Rollout",
                format!("phase: Paused, observedGeneration: '2', {available}"),
                false,
            ),
            (
                "monitoring.coreos.com/v1",
                "Prometheus",
                available.to_owned(),
                false,
            ),
            (
                "monitoring.coreos.com/v1",
                "ServiceMonitor",
                String::new(),
                true,
            ),
            (
                "postgresql.cnpg.io/v1",
                "Cluster",
                format!("readyInstances: 3, {ready}"),
                true,
            ),
            (
                "postgresql.cnpg.io/v1",
                "Cluster",
                format!("readyInstances: 2, {ready}"),
                false,
            ),
            (
                "postgresql.cnpg.io/v1",
                "Database",
                "applied: false".to_owned(),
                false,
            ),
            (
                "apps.kubeblocks.io/v1",
                "Cluster",
                "phase: Running, observedGeneration: 2".to_owned(),
                true,
            ),
            (
                "apps.kubeblocks.io/v1",
                "Cluster",
                "phase: Running, observedGeneration: 1".to_owned(),
                false,
            ),
            (
                "apps.kubeblocks.io/v1",
                "Cluster",
                "phase: Updating".to_owned(),
                false,
            ),
            (
                "multicluster.x-k8s.io/v1alpha1",
                "ServiceExport",
                "conditions: [{type: Conflict, status: 'True'}]".to_owned(),
                false,
            ),
        ] {
            let object = parse_object(
                api_version,
                kind,
                &format!("spec: {{instances: 3}}, status: {{{status}}}"),
            );
            let health = InterpreterRegistry::default()
                .observe_status(&object)
                .health;
            assert_eq!(health, ResourceHealth::from(expected), "{kind} {status}");
        }
    }
}
