//! The CustomResourceDefinitions that the hub installs. Their schemas are generated from the API
//! types.

mod admission;
mod constraints;
mod federation;
mod schema;

pub(crate) use admission::ADMISSION_KINDS;
pub use admission::build_admission_policies;
use serde_json::{Value, json};

use self::schema::{build_constrained_schema, build_free_form_schema, build_unconstrained_schema};
use super::application::ApplicationSpec;
use super::application::status::ApplicationStatus;
use super::binding::{BindingSpec, BindingStatus};
use super::cluster::{ClusterSpec, ClusterStatus};
use super::interpreter::InterpreterSpec;
use super::operation::{OperationSpec, OperationStatus};
use super::overrides::OverrideSpec;
use super::policy_status::PolicyStatus;
use super::propagation::PropagationSpec;
use super::replication::{REPLICATION_POLICY, ReplicationSpec, ReplicationStatus};
use super::rollout::{RolloutSpec, RolloutStatus};
use super::rollout_policy::RolloutPolicySpec;
use super::taint_policy::TaintPolicySpec;
use super::*;

/// Builds the manifest of every CustomResourceDefinition that the hub installs.
pub fn build_crds() -> Vec<Value> {
    build_crd_definitions()
        .iter()
        .chain(&federation::build_federation_definitions())
        .map(CrdDefinition::to_manifest)
        .collect()
}

/// The parts of a CRD that differ between kinds.
struct CrdDefinition {
    kind: KnownResource,
    short_names: &'static [&'static str],
    spec: Value,
    status: Value,
    /// The printer columns before Age, which every kind has.
    columns: Vec<Value>,
}

fn build_crd_definitions() -> Vec<CrdDefinition> {
    let define_policy =
        |kind, short_names, spec: &Value, extra_columns: Vec<Value>| CrdDefinition {
            kind,
            short_names,
            spec: spec.clone(),
            status: build_constrained_schema::<PolicyStatus>("status"),
            columns: [build_column("Objects", "integer", ".status.matchedObjects")]
                .into_iter()
                .chain([
                    build_column("Clusters", "integer", ".status.matchedClusters"),
                    build_condition_column("Valid"),
                ])
                .chain(extra_columns)
                .chain([build_column(
                    "Finding",
                    "string",
                    ".status.findings[0].code",
                )])
                .chain([into_wide_column(build_column(
                    "Message",
                    "string",
                    ".status.findings[0].message",
                ))])
                .collect(),
        };
    let build_propagation_columns = || {
        vec![
            build_column("Priority", "integer", ".spec.priority"),
            into_wide_column(build_column(
                "Conflicts",
                "string",
                ".spec.conflictResolution",
            )),
        ]
    };
    let define_binding = |kind, short_names| CrdDefinition {
        kind,
        short_names,
        spec: build_unconstrained_schema::<BindingSpec>(),
        status: build_unconstrained_schema::<BindingStatus>(),
        columns: vec![
            build_column("Policy", "string", ".spec.policy.name"),
            build_condition_column("Scheduled"),
            build_condition_column("FullyApplied"),
            into_wide_column(build_condition_column("Healthy")),
            build_column("Status", "string", ".status.summary"),
        ],
    };
    // Published KubeBlocks definitions contain undeclared fields. The API server must not prune
    // them, so that the hub can warn about them.
    let define_kubeblocks_kind = |kind, short_names, columns: &[(&str, &str)]| CrdDefinition {
        kind,
        short_names,
        spec: build_free_form_schema(),
        status: build_free_form_schema(),
        columns: columns
            .iter()
            .map(|(name, path)| build_column(name, "string", path))
            .collect(),
    };
    let propagation_schema = build_constrained_schema::<PropagationSpec>("spec");
    let override_schema = build_constrained_schema::<OverrideSpec>("spec");
    let definition = ("Definition", ".spec.clusterDefinitionRef");
    let phase = ("Phase", ".status.phase");
    let rollout_schema = build_constrained_schema::<RolloutPolicySpec>("spec");
    let version = ("Version", ".spec.clusterVersionRef");
    vec![
        CrdDefinition {
            kind: CLUSTER,
            short_names: &["member", "members"],
            spec: build_constrained_schema::<ClusterSpec>("spec"),
            status: build_constrained_schema::<ClusterStatus>("status"),
            columns: vec![
                build_column("Version", "string", ".status.kubernetesVersion"),
                build_column("Mode", "string", ".spec.syncMode"),
                build_condition_column("Ready"),
                build_column("Region", "string", ".spec.region"),
                into_wide_column(build_column("Provider", "string", ".spec.provider")),
                into_wide_column(build_column("Endpoint", "string", ".spec.apiEndpoint")),
            ],
        },
        define_policy(
            PROPAGATION_POLICY,
            &["pp"],
            &propagation_schema,
            build_propagation_columns(),
        ),
        define_policy(
            CLUSTER_PROPAGATION_POLICY,
            &["cpp"],
            &propagation_schema,
            build_propagation_columns(),
        ),
        define_policy(
            OVERRIDE_POLICY,
            &["op"],
            &override_schema,
            vec![build_condition_column("Applied")],
        ),
        define_policy(
            CLUSTER_OVERRIDE_POLICY,
            &["cop"],
            &override_schema,
            vec![build_condition_column("Applied")],
        ),
        CrdDefinition {
            kind: CLUSTER_TAINT_POLICY,
            short_names: &[],
            spec: build_constrained_schema::<TaintPolicySpec>("spec"),
            status: build_constrained_schema::<PolicyStatus>("status"),
            columns: vec![
                build_column("Taint", "string", ".spec.taints[0].key"),
                build_column("Effect", "string", ".spec.taints[0].effect"),
                build_condition_column("Valid"),
            ],
        },
        define_policy(ROLLOUT_POLICY, &["rop"], &rollout_schema, Vec::new()),
        define_policy(
            CLUSTER_ROLLOUT_POLICY,
            &["crop"],
            &rollout_schema,
            Vec::new(),
        ),
        CrdDefinition {
            kind: ROLLOUT,
            short_names: &[],
            spec: build_unconstrained_schema::<RolloutSpec>(),
            status: build_unconstrained_schema::<RolloutStatus>(),
            columns: vec![
                build_column("Policy", "string", ".status.policy.name"),
                build_column("Revision", "integer", ".status.revision"),
                build_column("Phase", "string", ".status.phase"),
                build_column("Message", "string", ".status.message"),
            ],
        },
        define_application(APPLICATION),
        define_application(CLUSTER_APPLICATION),
        define_binding(RESOURCE_BINDING, &["rb"]),
        define_binding(CLUSTER_RESOURCE_BINDING, &["crb"]),
        CrdDefinition {
            kind: INTERPRETER,
            short_names: &["ric"],
            spec: build_constrained_schema::<InterpreterSpec>("spec"),
            status: build_constrained_schema::<PolicyStatus>("status"),
            columns: vec![
                build_column("Target-API-Version", "string", ".spec.target.apiVersion"),
                build_column("Target-Kind", "string", ".spec.target.kind"),
                build_condition_column("Valid"),
            ],
        },
        CrdDefinition {
            kind: REPLICATION_POLICY,
            short_names: &[],
            spec: build_constrained_schema::<ReplicationSpec>("spec"),
            status: build_unconstrained_schema::<ReplicationStatus>(),
            columns: vec![
                build_column("Database", "string", ".spec.database"),
                build_column("Mode", "string", ".spec.mode"),
                build_column("Primary", "string", ".status.topology.primary"),
                build_column("Epoch", "integer", ".status.topology.epoch"),
                build_condition_column("Ready"),
            ],
        },
        CrdDefinition {
            kind: DATABASE_OPERATION,
            short_names: &["dbop"],
            spec: build_constrained_schema::<OperationSpec>("spec"),
            status: build_unconstrained_schema::<OperationStatus>(),
            columns: [
                ("Database", ".spec.database"),
                ("Type", ".spec.type"),
                ("Backup", ".spec.backup"),
                phase,
            ]
            .map(|(name, path)| build_column(name, "string", path))
            .into_iter()
            .chain([into_wide_column(build_column(
                "Message",
                "string",
                ".status.message",
            ))])
            .collect(),
        },
        define_kubeblocks_kind(
            DATABASE,
            &["db"],
            &[
                definition,
                version,
                ("Termination", ".spec.terminationPolicy"),
                phase,
            ],
        ),
        define_kubeblocks_kind(
            CLUSTER_DEFINITION,
            &["cd"],
            &[("Type", ".spec.type"), phase],
        ),
        define_kubeblocks_kind(CLUSTER_VERSION, &["cv"], &[definition, phase]),
        define_kubeblocks_kind(
            CONFIG_CONSTRAINT,
            &["cc"],
            &[("Format", ".spec.formatterConfig.format"), phase],
        ),
        define_kubeblocks_kind(
            SERVICE_DESCRIPTOR,
            &["sd"],
            &[("Service-Kind", ".spec.serviceKind"), phase],
        ),
    ]
}

fn define_application(kind: KnownResource) -> CrdDefinition {
    let mut spec = build_constrained_schema::<ApplicationSpec>("spec");
    if !kind.namespaced {
        spec["required"] = json!(["source", "targetNamespace"]);
    } else if let Some(properties) = spec["properties"].as_object_mut() {
        properties.remove("targetNamespace");
    }
    if let Some(values) = spec["properties"]["values"].as_object_mut() {
        // The API server prunes a null under `additionalProperties`, and retains an unknown one.
        values.remove("additionalProperties");
        values.insert("x-kubernetes-preserve-unknown-fields".into(), json!(true));
    }
    CrdDefinition {
        kind,
        short_names: &[],
        spec,
        status: build_unconstrained_schema::<ApplicationStatus>(),
        columns: vec![
            build_column("Chart", "string", ".spec.source.helm.chart"),
            build_column("Version", "string", ".spec.source.helm.version"),
            build_condition_column("Healthy"),
        ],
    }
}

fn build_column(name: &str, type_: &str, path: &str) -> Value {
    json!({"name": name, "type": type_, "jsonPath": path})
}

fn build_condition_column(type_: &str) -> Value {
    build_column(
        type_,
        "string",
        &format!(".status.conditions[?(@.type==\"{type_}\")].status"),
    )
}

/// Marks `column` as printed only with `-o wide`.
fn into_wide_column(mut column: Value) -> Value {
    column["priority"] = json!(1);
    column
}

fn build_metadata(name: &str) -> Value {
    json!({"name": name, "labels": {"app.kubernetes.io/managed-by": "pennant"}})
}

impl CrdDefinition {
    fn to_manifest(&self) -> Value {
        let KnownResource {
            api_version,
            kind,
            plural,
            namespaced,
        } = self.kind;
        let (group, version) = api_version.split_once('/').unwrap_or_default();
        let root_schema = json!({
            "type": "object",
            "required": ["spec"],
            "properties": {
                "apiVersion": {"type": "string"},
                "kind": {"type": "string"},
                "metadata": constraints::build_metadata_schema(self.kind),
                "spec": self.spec,
                "status": self.status,
            },
        });
        let age = build_column("Age", "date", ".metadata.creationTimestamp");
        let columns: Vec<_> = self.columns.iter().chain([&age]).collect();
        let served_version = json!({
            "name": version,
            "served": true,
            "storage": true,
            "additionalPrinterColumns": columns,
            "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": root_schema},
        });

        // `karmada-io`, as in Karmada; likewise `kubeblocks` and `pennant`.
        let project = group.rsplit('.').nth(1).unwrap_or(group);
        let category = if project == "karmada" {
            "karmada-io"
        } else {
            project
        };
        let mut names = json!({
            "kind": kind,
            "listKind": format!("{kind}List"),
            "plural": plural,
            "singular": kind.to_lowercase(),
            "categories": [category],
        });
        if !self.short_names.is_empty() {
            names["shortNames"] = json!(self.short_names);
        }
        let scope = if namespaced { "Namespaced" } else { "Cluster" };
        json!({
            "apiVersion": CRD.api_version,
            "kind": CRD.kind,
            "metadata": build_metadata(&format!("{plural}.{group}")),
            "spec": {"group": group, "names": names, "scope": scope, "versions": [served_version]},
        })
    }
}
