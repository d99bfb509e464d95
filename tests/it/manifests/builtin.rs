//! Generates the table of built-in kinds, and compares it and the schema validation with a real
//! API server.
//!
//! To regenerate the table, update `HEADER` and list a checkout of each Kubernetes version, oldest
//! first:
//!
//!     KUBERNETES_SOURCES=DIR:DIR... cargo test --test it built_in_kinds

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use pennant::api::object::{ObjectExt, as_items, get_api_group};
use pennant::manifest::{find_violations, is_namespaced, parse_yaml};
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use crate::harness::get_eu_member;

const TABLE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/manifest/builtin.txt");
const HEADER: &str = "# From the OpenAPI documents of Kubernetes 1.34 to 1.37 (Apache-2.0). \
                      tests/it/manifests/builtin.rs regenerates it.\n";

#[test]
fn built_in_kinds_table_covers_api_server() {
    if let Some(directories) = std::env::var_os("KUBERNETES_SOURCES") {
        let mut table = SchemaTable::default();
        for directory in std::env::split_paths(&directories) {
            table.add_checkout(&directory);
        }
        fs::write(TABLE_PATH, table.format_table()).unwrap();
    }
    let stored_table = fs::read_to_string(TABLE_PATH).unwrap();
    let mut served_table = SchemaTable::default();
    for path in get_eu_member()
        .send_request(ApiRequest::get("/openapi/v3"))
        .unwrap()["paths"]
        .as_object()
        .unwrap()
        .keys()
    {
        // Other tests install and delete custom kinds, some of them under k8s.io.
        let group = path.split('/').nth(1).unwrap_or_default();
        if is_group_version(path) && (!group.contains('.') || group.ends_with(".k8s.io")) {
            match (
                get_eu_member().send_request(ApiRequest::get(format!("/{path}"))),
                get_eu_member().send_request(ApiRequest::get(format!("/openapi/v3/{path}"))),
            ) {
                (Ok(discovery), Ok(document)) => {
                    served_table.add_group_version(&discovery, &document)
                }
                failure => assert!(
                    !stored_table.contains(&format!("\nkind {group}/")),
                    "{path}: {failure:?}"
                ),
            }
        }
    }
    assert!(
        served_table.kinds.len() > 50,
        "the server has only {} kinds",
        served_table.kinds.len()
    );
    for (kind, description) in &served_table.kinds {
        assert!(
            stored_table.contains(&format!("\nkind {kind} {description}\n")),
            "{kind} {description} is not in the table"
        );
    }
    for (type_name, fields) in &served_table.types {
        let line = stored_table
            .lines()
            .find_map(|line| line.strip_prefix(&format!("type {type_name} ")))
            .unwrap_or_default();
        for (
            name,
            SchemaTableField {
                description,
                required,
            },
        ) in fields
        {
            // A field that one version does not require is optional in the table.
            let matches_field = |token: &str| {
                token == format!("{name}:{description}")
                    || (*required && token == format!("{name}!:{description}"))
            };
            assert!(
                line.split(' ').any(matches_field),
                "the table entry of {type_name} is missing {name}:{description}"
            );
        }
    }
}

#[test]
fn built_in_table_includes_scope_of_newer_kinds() {
    assert_eq!(
        is_namespaced(
            "admissionregistration.k8s.io/v1",
            "MutatingAdmissionPolicyBinding"
        ),
        Some(false)
    );
    assert_eq!(
        is_namespaced("certificates.k8s.io/v1", "ClusterTrustBundle"),
        Some(false)
    );
    assert_eq!(
        is_namespaced("certificates.k8s.io/v1", "PodCertificateRequest"),
        Some(true)
    );
}

#[test]
fn schema_validation_matches_api_server() {
    let namespace = get_eu_member().create_namespace("schema");
    let format_container_case = |fields: &str| {
        format!("v1, kind: Pod, spec: {{containers: [{{name: a, image: a, {fields}}}]}}")
    };
    let format_pod_spec_case = |fields: &str| {
        format!("v1, kind: Pod, spec: {{containers: [{{name: a, image: a}}], {fields}}}")
    };
    let valid_cases = [
        format_container_case(
            "resources: {limits: {cpu: 1, memory: '1e9'}, requests: {cpu: 0.5, memory: 100Mi}}",
        ),
        format_container_case("env: null, args: [], securityContext: {runAsUser: null}"),
        format_container_case(
            "livenessProbe: {httpGet: {port: http, httpHeaders: [{name: a}]}}, readinessProbe: {tcpSocket: {port: 80}}",
        ),
        format_container_case("lifecycle: {preStop: {sleep: {}}}"),
        format_pod_spec_case("securityContext: {sysctls: [{name: kernel.shm_rmid_forced}]}"),
        format_pod_spec_case(
            "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1}]}}",
        ),
        format_pod_spec_case(
            "volumes: [{name: a, iscsi: {targetPortal: a, iqn: 'iqn.2001-04.com.example:a'}}]",
        ),
        "v1, kind: LimitRange, spec: {}".to_owned(),
        "v1, kind: Secret, data: {a: \"YQ\\n==\", b: ''}".to_owned(),
        "storage.k8s.io/v1, kind: CSIDriver".to_owned(),
        "storage.k8s.io/v1, kind: CSIDriver, spec: {tokenRequests: [{}]}".to_owned(),
        "rbac.authorization.k8s.io/v1, kind: RoleBinding, roleRef: {kind: Role, name: a}"
            .to_owned(),
    ];
    let invalid_cases = [
        format_container_case("env: [{name: A, value: 1}]"),
        format_container_case("env: {}"),
        format_container_case("tty: 'true'"),
        format_container_case("ports: [{containerPort: '80'}]"),
        format_container_case("ports: [{containerPort: 4294967376}]"),
        format_container_case("ports: [{name: http}]"),
        format_container_case("resources: {limits: {memory: 1GB}}"),
        format_container_case("readinessProbe: {tcpSocket: {port: 80.5}}"),
        format_container_case("imagePullPolice: Always"),
        "v1, kind: ConfigMap, data: {a: true}".to_owned(),
        "v1, kind: Secret, data: {a: 'not base64'}".to_owned(),
    ];
    // Pod admission requires this ServiceAccount, and the server runs no controller to create it.
    get_eu_member().apply_objects(json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "default", "namespace": namespace},
    }));
    let cases = valid_cases
        .iter()
        .map(|case| (case, 0))
        .chain(invalid_cases.iter().map(|case| (case, 1)));
    for (case, expected_count) in cases {
        let object = parse_yaml(&format!("{{metadata: {{name: a}}, apiVersion: {case}}}")).unwrap();
        let collection = get_eu_member()
            .wait_for_resource(object.kind())
            .build_collection_path(&namespace);
        let response = get_eu_member().send_request(
            ApiRequest::create(collection, &object)
                .with_param("dryRun", "All")
                .with_param("fieldValidation", "Strict"),
        );
        assert_eq!(
            response.is_ok(),
            expected_count == 0,
            "{case}: {response:?}"
        );
        assert_eq!(find_violations(&object).len(), expected_count, "{case}");
    }
}

/// Whether `path` is `api/VERSION` or `apis/GROUP/VERSION`.
fn is_group_version(path: &str) -> bool {
    matches!(
        path.split('/').collect::<Vec<_>>()[..],
        ["api", _] | ["apis", _, _]
    )
}

/// The union of several versions' kinds and fields.
#[derive(Default)]
struct SchemaTable {
    kinds: BTreeMap<String, String>,
    types: BTreeMap<String, BTreeMap<String, SchemaTableField>>,
}

struct SchemaTableField {
    /// The field's type and merge strategy.
    description: String,
    /// Whether every Kubernetes version requires the field.
    required: bool,
}

impl SchemaTable {
    fn add_checkout(&mut self, directory: &Path) {
        let read_json =
            |path: &Path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
        for path in fs::read_dir(directory.join("api/openapi-spec/v3"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let name = path
                .file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .trim_end_matches("_openapi.json");
            if is_group_version(&name.replace("__", "/")) {
                let discovery = read_json(&directory.join(format!("api/discovery/{name}.json")));
                self.add_group_version(&discovery, &read_json(&path));
            }
        }
    }

    fn add_group_version(&mut self, discovery: &Value, document: &Value) {
        let schemas = &document["components"]["schemas"];
        let api_version = discovery["groupVersion"].as_str().unwrap();
        let mut pending_ids = Vec::new();
        for resource in as_items(&discovery["resources"]) {
            let plural = resource["name"].as_str().unwrap();
            let kind = resource["kind"].as_str().unwrap();
            let identity = json!({
                "group": get_api_group(api_version),
                "version": api_version.rsplit('/').next(),
                "kind": kind,
            });
            let id = schemas.as_object().unwrap().keys().find(|id| {
                is_built_in_type(id)
                    && as_items(&schemas[id]["x-kubernetes-group-version-kind"]).contains(&identity)
            });
            let Some(id) = id.filter(|_| !plural.contains('/')) else {
                continue;
            };
            let scope = if resource["namespaced"] == true {
                "namespaced"
            } else {
                "cluster"
            };
            let mut description = format!("{} {scope} {plural}", format_type_name(id));
            for short_name in as_items(&resource["shortNames"]) {
                write!(description, " {}", short_name.as_str().unwrap()).unwrap();
            }
            self.kinds
                .insert(format!("{api_version} {kind}"), description);
            pending_ids.push(id.as_str());
        }
        let mut visited_ids = BTreeSet::new();
        while let Some(id) = pending_ids.pop() {
            if visited_ids.insert(id) {
                self.add_type(id, schemas, &mut pending_ids);
            }
        }
    }

    fn add_type<'a>(&mut self, id: &str, schemas: &'a Value, pending_ids: &mut Vec<&'a str>) {
        let fields = self.types.entry(format_type_name(id)).or_default();
        let is_new_type = fields.is_empty();
        for (name, schema) in schemas[id]["properties"].as_object().unwrap() {
            // The status of a template is never propagated, so its schema is not needed.
            let is_status = name == "status" && schema["type"].is_null();
            let field_type = if is_status {
                "any".to_owned()
            } else {
                format_type(schema, schemas, pending_ids)
            };
            let required = fields.get(name).map_or(is_new_type, |field| field.required);
            fields.insert(
                name.clone(),
                SchemaTableField {
                    description: field_type + &format_strategy(schema),
                    required,
                },
            );
        }
        for (name, field) in fields {
            field.required &= as_items(&schemas[id]["required"])
                .iter()
                .any(|required| required == name);
        }
    }

    fn format_table(&self) -> String {
        let mut text = HEADER.to_owned();
        for (kind, description) in &self.kinds {
            writeln!(text, "kind {kind} {description}").unwrap();
        }
        for (type_name, fields) in &self.types {
            write!(text, "type {type_name}").unwrap();
            for (
                name,
                SchemaTableField {
                    description,
                    required,
                },
            ) in fields
            {
                write!(
                    text,
                    " {name}{}:{description}",
                    if *required { "!" } else { "" }
                )
                .unwrap();
            }
            text.push('\n');
        }
        text
    }
}

fn is_built_in_type(id: &str) -> bool {
    let packages = [
        "api",
        "apimachinery",
        "apiextensions-apiserver",
        "kube-aggregator",
    ];
    packages
        .iter()
        .any(|package| id.starts_with(&format!("io.k8s.{package}.")))
}

/// Qualifies the name by group and version, except in the core and meta groups.
fn format_type_name(id: &str) -> String {
    let [.., group, version, name] = id.split('.').collect::<Vec<_>>()[..] else {
        panic!("unexpected id {id}")
    };
    if matches!(group, "core" | "meta") {
        name.to_owned()
    } else {
        format!("{group}.{version}.{name}")
    }
}

/// Formats the type of `schema`, and appends the IDs of the types it references to `pending_ids`.
fn format_type<'a>(
    schema: &'a Value,
    schemas: &'a Value,
    pending_ids: &mut Vec<&'a str>,
) -> String {
    if let Some(reference) = schema["$ref"]
        .as_str()
        .or(schema["allOf"][0]["$ref"].as_str())
    {
        let id = reference.rsplit('/').next().unwrap();
        if schemas[id]["properties"].is_object() {
            pending_ids.push(id);
            return format_type_name(id);
        }
        return if id.ends_with(".Quantity") {
            "quantity".into()
        } else {
            format_type(&schemas[id], schemas, pending_ids)
        };
    }
    match (schema["type"].as_str(), schema["format"].as_str()) {
        (_, Some(name @ ("int32" | "int64" | "byte" | "int-or-string")))
        | (Some(name @ ("string" | "boolean" | "number")), _) => name.into(),
        (Some("array"), _) => format!("[]{}", format_type(&schema["items"], schemas, pending_ids)),
        (Some("object"), _) if schema["additionalProperties"].is_object() => {
            format!(
                "{{}}{}",
                format_type(&schema["additionalProperties"], schemas, pending_ids)
            )
        }
        _ => "any".into(),
    }
}

fn format_strategy(schema: &Value) -> String {
    let declared = schema["x-kubernetes-patch-strategy"]
        .as_str()
        .unwrap_or_default();
    match schema["x-kubernetes-patch-merge-key"].as_str() {
        Some(key) if declared.contains("merge") => {
            let keys = schema["x-kubernetes-list-map-keys"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            keys.filter(|other| *other != key)
                .fold(format!("@{key}"), |keys, other| keys + "," + other)
        }
        None if declared.contains("merge") => "@set".into(),
        _ if declared == "replace" => "@whole".into(),
        _ => String::new(),
    }
}
