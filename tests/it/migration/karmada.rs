//! A mock of Karmada 1.18: an API server with its objects, and its controllers' writes to members.

use std::ops::Deref;

use pennant::api::object::{ObjectExt, set_metadata_entry};
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use crate::harness::{TestServer, get_eu_member, get_us_member};

const KARMADA_FIELD_MANAGER: &str = "karmada-controller-manager";

pub struct MockKarmada(TestServer);

impl Deref for MockKarmada {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.0
    }
}

/// Builds a CRD that accepts any fields. `name` is `<plural>.<group>`.
pub fn build_crd(name: &str, version: &str, kind: &str, scope: &str) -> Value {
    let (plural, group) = name.split_once('.').unwrap();
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": name},
        "spec": {
            "group": group, "scope": scope, "names": {"plural": plural, "kind": kind},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

fn build_namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

impl MockKarmada {
    /// Starts a server with the members eu and us registered.
    pub fn start_server() -> Self {
        let server = TestServer::start_hub();
        for (name, version, kind, scope) in [
            ("clusters.cluster", "v1alpha1", "Cluster", "Cluster"),
            (
                "propagationpolicies.policy",
                "v1alpha1",
                "PropagationPolicy",
                "Namespaced",
            ),
            (
                "overridepolicies.policy",
                "v1alpha1",
                "OverridePolicy",
                "Namespaced",
            ),
            (
                "resourcebindings.work",
                "v1alpha2",
                "ResourceBinding",
                "Namespaced",
            ),
            (
                "multiclusteringresses.networking",
                "v1alpha1",
                "MultiClusterIngress",
                "Namespaced",
            ),
            ("works.work", "v1alpha1", "Work", "Namespaced"),
            (
                "federatedhpas.autoscaling",
                "v1alpha1",
                "FederatedHPA",
                "Namespaced",
            ),
        ] {
            server.apply_objects(build_crd(
                &format!("{name}.karmada.io"),
                version,
                kind,
                scope,
            ));
            server.wait_for_resource(kind);
        }
        server.apply_objects(
            [
                "karmada-system",
                "karmada-cluster",
                "karmada-es-eu",
                "karmada-es-us",
            ]
            .map(build_namespace)
            .to_vec(),
        );
        for member in [get_eu_member(), get_us_member()] {
            let name = member.name();
            let secret = json!({"namespace": "karmada-cluster", "name": name});
            server.apply_objects(json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": secret,
                "stringData": {
                    "token": member.cluster.read_token().unwrap(),
                    "caBundle": member.cluster.read_ca_certificate().unwrap(),
                },
            }));
            let kube_system = member.get_object("Namespace", "", "kube-system").unwrap();
            server.apply_objects(json!({
                "apiVersion": "cluster.karmada.io/v1alpha1",
                "kind": "Cluster",
                "metadata": {"name": name, "finalizers": ["karmada.io/cluster-controller"]},
                "spec": {
                    "syncMode": "Push",
                    "apiEndpoint": member.format_url(),
                    "secretRef": secret,
                    "region": name,
                    "id": kube_system.get_metadata_field("uid"),
                    "impersonatorSecretRef": {
                        "namespace": "karmada-cluster",
                        "name": format!("{name}-impersonator"),
                    },
                },
            }));
        }
        Self(server)
    }

    /// Creates a binding with `spec`, and returns `template` with the labels that refer to
    /// `policy`.
    pub fn bind_template(&self, template: &Value, policy: &str, mut spec: Value) -> Value {
        let name = template.name();
        let namespace = template.namespace();
        let api_version = template.api_version();
        let kind = template.kind();
        let mut metadata = json!({
            "name": name,
            "namespace": namespace,
            "labels": {"propagationpolicy.karmada.io/permanent-id": "1"},
            "annotations": {
                "propagationpolicy.karmada.io/name": policy,
                "propagationpolicy.karmada.io/namespace": namespace,
            },
        });
        spec["resource"] =
            json!({"apiVersion": api_version, "kind": kind, "name": name, "namespace": namespace});
        let claimed = self.apply_objects_as(
            KARMADA_FIELD_MANAGER,
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}),
        );
        metadata["name"] = format!("{name}-{}", kind.to_lowercase()).into();
        self.apply_objects(json!({
            "apiVersion": "work.karmada.io/v1alpha2",
            "kind": "ResourceBinding",
            "metadata": metadata,
            "spec": spec,
        }));
        claimed
    }

    /// Creates a Work for `member`, and creates its manifest on `member`.
    pub fn propagate_template(
        &self,
        template: &Value,
        member: &TestServer,
        apply_overrides: impl Fn(&mut Value),
    ) {
        let mut manifest = template.clone();
        apply_overrides(&mut manifest);
        pennant::propagation::interpreter::strip_server_fields(&mut manifest);
        if let Some(Value::Object(spec)) = manifest.get_mut("spec") {
            spec.retain(|field, _| !field.starts_with("clusterIP"));
        }
        if manifest.kind() == "Job" {
            manifest["spec"]["selector"] = json!({"matchLabels": {}});
            manifest["spec"]["template"]["metadata"]["labels"] = json!({});
        }
        let name = format!("{}-{}", manifest.name(), manifest.kind().to_lowercase());
        let namespace = format!("karmada-es-{}", member.name());
        for (map, key, value) in [
            ("labels", "karmada.io/managed", "true"),
            ("labels", "work.karmada.io/permanent-id", "2"),
            ("annotations", "work.karmada.io/name", &name),
            ("annotations", "work.karmada.io/namespace", &namespace),
            (
                "annotations",
                "work.karmada.io/conflict-resolution",
                "abort",
            ),
            (
                "annotations",
                "resourcetemplate.karmada.io/uid",
                template.get_metadata_field("uid"),
            ),
        ] {
            set_metadata_entry(&mut manifest, map, key, value);
        }
        self.apply_objects(json!({
            "apiVersion": "work.karmada.io/v1alpha1",
            "kind": "Work",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {"workload": {"manifests": [manifest]}},
        }));
        let collection = member
            .wait_for_resource(manifest.kind())
            .build_collection_path(manifest.namespace());
        member
            .send_request(ApiRequest::create(
                format!("{collection}?fieldManager={KARMADA_FIELD_MANAGER}"),
                &manifest,
            ))
            .unwrap();
    }

    /// Whether Karmada's Secret for `member` contains a token.
    pub fn has_token(&self, member: &str) -> bool {
        self.get_object("Secret", "karmada-cluster", member)
            .unwrap()["data"]["token"]
            .is_string()
    }
}
