//! Application and ClusterApplication: a Helm chart or a bundle of manifests that is rendered on
//! the hub and propagated as one unit.

pub(crate) mod status;

use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::labels::SYSTEM_NAMESPACE;
use super::object::{ObjectExt, ObjectKey};
use super::{
    APPLICATION, CLUSTER_APPLICATION, FieldError, ValidationErrors, decode_field_strictly,
    is_default,
};

/// Helm's limit for a release name.
pub(crate) const MAX_NAME_BYTES: usize = 53;
/// The syntax of an application's name and of a namespace.
pub(crate) const DNS_LABEL_PATTERN: &str = "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$";
/// The syntax of `spec.source.bundle.digest`.
pub(crate) const DIGEST_PATTERN: &str = "^sha256:[0-9a-f]{64}$";
/// The syntax of `spec.source.helm.repository`. It has no credentials, query, escape or dot
/// segment, so that a prefix of it identifies a location.
pub(crate) const REPOSITORY_PATTERN: &str =
    r"^(https?|oci)://[A-Za-z0-9\[][-A-Za-z0-9.:\[\]]*(/[-A-Za-z0-9_~][-A-Za-z0-9_~.+]*)*/?$";
/// The syntax of `spec.source.helm.chart`.
pub(crate) const CHART_PATTERN: &str = "^[A-Za-z0-9][-A-Za-z0-9_.]*$";
/// The syntax of `spec.source.helm.version`.
pub(crate) const VERSION_PATTERN: &str = r"^v?[0-9]+\.[0-9]+\.[0-9]+([-+][-+.A-Za-z0-9]+)?$";
/// The limit on the length of `valuesFrom` and of `dependsOn`.
pub(crate) const MAX_REFERENCE_COUNT: usize = 32;

/// A Helm chart or a bundle of manifests, with its values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApplicationSpec {
    /// What to render. Exactly one of `helm` and `bundle` is required.
    pub(crate) source: ApplicationSource,
    /// The release's namespace on each member cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_namespace: String,
    /// The chart's values. They take precedence over `valuesFrom`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) values: Map<String, Value>,
    /// JSON Pointers to the values that reach the chart as integers, as with helm's `--set`. Any
    /// other number is a float, as in a values file, and prints as `1e+06` from a million.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) integer_paths: Vec<String>,
    /// Values in Secrets or ConfigMaps on the hub. A later entry takes precedence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) values_from: Vec<ValuesSource>,
    /// The applications that must be healthy on a member cluster before this one is applied there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) depends_on: Vec<ApplicationRef>,
}

/// The origin of an application's manifests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ApplicationSource {
    /// A chart in a repository.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) helm: Option<HelmSource>,
    /// A local chart, manifests or a kustomization that `pennant app apply` uploaded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) bundle: Option<BundleSource>,
}

/// A chart in an HTTP or OCI repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HelmSource {
    /// The repository's URL, without the chart's name. The scheme is `https`, `http` or `oci`.
    pub(crate) repository: String,
    /// The chart's name.
    pub(crate) chart: String,
    /// The chart's exact version. A range is not accepted.
    pub(crate) version: String,
    /// A Secret with any of the keys `username`, `password` and `ca.crt`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) secret_ref: Option<LocalObjectRef>,
    /// Connects to an OCI registry without TLS.
    #[serde(default, rename = "plainHTTP", skip_serializing_if = "is_default")]
    pub(crate) plain_http: bool,
}

/// An uploaded bundle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct BundleSource {
    /// The SHA-256 digest of the bundle's archive, as `sha256:HEX`.
    pub(crate) digest: String,
}

/// An object in an Application's namespace, or in `pennant-system` for a ClusterApplication.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct LocalObjectRef {
    /// The object's name.
    pub(crate) name: String,
}

/// Values in one key of a Secret or a ConfigMap, whose name may contain `${cluster.*}` variables.
/// Exactly one of `secretRef` and `configMapRef` is required.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ValuesSource {
    /// The Secret to read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) secret_ref: Option<LocalObjectRef>,
    /// The ConfigMap to read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) config_map_ref: Option<LocalObjectRef>,
    /// The key to read. The default is `values.yaml`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) key: String,
    /// The dot-separated path of one value, which is set to the key's text. By default, the text is
    /// parsed as a YAML map of values.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_path: String,
    /// Skips the entry if the object or the key does not exist.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) optional: bool,
}

/// Another application.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ApplicationRef {
    /// The application's name.
    pub(crate) name: String,
    /// The default is the kind of the dependent application. An Application is looked up in the
    /// namespace of the dependent's release.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kind: Option<ApplicationKind>,
}

/// The kind of an application.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ApplicationKind {
    Application,
    ClusterApplication,
}

/// Whether `key` names an Application or a ClusterApplication.
pub(crate) fn is_application_key(key: &ObjectKey) -> bool {
    APPLICATION.matches_key(key) || CLUSTER_APPLICATION.matches_key(key)
}

/// The hub namespace of the bundle, Secrets and ConfigMaps that `application` references.
pub(crate) fn get_reference_namespace(application: &ObjectKey) -> &str {
    match application.namespace() {
        "" => SYSTEM_NAMESPACE,
        namespace => namespace,
    }
}

fn matches_pattern(pattern: &'static str, text: &str) -> bool {
    static COMPILED_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        [
            DNS_LABEL_PATTERN,
            DIGEST_PATTERN,
            REPOSITORY_PATTERN,
            CHART_PATTERN,
            VERSION_PATTERN,
        ]
        .into_iter()
        .flat_map(Regex::new)
        .collect()
    });
    COMPILED_PATTERNS
        .iter()
        .any(|regex| regex.as_str() == pattern && regex.is_match(text))
}

#[derive(Default)]
struct SpecValidator(Vec<FieldError>);

impl SpecValidator {
    fn require_condition(&mut self, is_valid: bool, field: impl Into<String>, message: &str) {
        if !is_valid {
            self.0.push(FieldError::new(field, message));
        }
    }

    fn validate_source(&mut self, source: &ApplicationSource) {
        self.require_condition(
            source.helm.is_some() != source.bundle.is_some(),
            "spec.source",
            "requires exactly one of helm and bundle",
        );
        if let Some(bundle) = &source.bundle {
            self.require_condition(
                matches_pattern(DIGEST_PATTERN, &bundle.digest),
                "spec.source.bundle.digest",
                "must be sha256: followed by 64 lower-case hexadecimal digits",
            );
        }
        let Some(helm) = &source.helm else { return };
        self.require_condition(
            matches_pattern(REPOSITORY_PATTERN, &helm.repository),
            "spec.source.helm.repository",
            "must be an https://, http:// or oci:// URL without credentials, a query or a dot \
             segment",
        );
        self.require_condition(
            matches_pattern(CHART_PATTERN, &helm.chart),
            "spec.source.helm.chart",
            "must be a chart name, without a path",
        );
        self.require_condition(
            matches_pattern(VERSION_PATTERN, &helm.version),
            "spec.source.helm.version",
            "must be an exact version, such as 1.2.3",
        );
        self.require_condition(
            !helm.plain_http || helm.is_oci(),
            "spec.source.helm.plainHTTP",
            "requires an oci:// repository",
        );
    }

    fn validate_references(&mut self, spec: &ApplicationSpec) {
        for (field, count) in [
            ("spec.valuesFrom", spec.values_from.len()),
            ("spec.dependsOn", spec.depends_on.len()),
        ] {
            let message = format!("has more than {MAX_REFERENCE_COUNT} entries");
            self.require_condition(count <= MAX_REFERENCE_COUNT, field, &message);
        }
        for (index, source) in spec.values_from.iter().enumerate() {
            self.require_condition(
                source.secret_ref.is_some() != source.config_map_ref.is_some(),
                format!("spec.valuesFrom[{index}]"),
                "requires exactly one of secretRef and configMapRef",
            );
            let path = &source.target_path;
            self.require_condition(
                path.is_empty()
                    || (path.split('.').count() <= 32 && !path.split('.').any(str::is_empty)),
                format!("spec.valuesFrom[{index}].targetPath"),
                "must be at most 32 keys separated by dots, such as auth.password",
            );
        }
        for (index, dependency) in spec.depends_on.iter().enumerate() {
            self.require_condition(
                matches_pattern(DNS_LABEL_PATTERN, &dependency.name),
                format!("spec.dependsOn[{index}].name"),
                "must be the name of an application",
            );
        }
    }
}

impl ApplicationSpec {
    /// Decodes and validates the spec of an Application or a ClusterApplication.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let mut spec: Self = decode_field_strictly(object, "spec")?;
        // Decoding drops nulls, with which values delete a default of the chart.
        if let Some(values) = object["spec"]["values"].as_object() {
            spec.values.clone_from(values);
        }
        let mut validator = SpecValidator::default();
        validator.require_condition(
            object.name().len() <= MAX_NAME_BYTES
                && matches_pattern(DNS_LABEL_PATTERN, object.name()),
            "metadata.name",
            "must be a DNS label of at most 53 characters, since it is the release name",
        );
        if object.kind() == CLUSTER_APPLICATION.kind {
            validator.require_condition(
                matches_pattern(DNS_LABEL_PATTERN, &spec.target_namespace),
                "spec.targetNamespace",
                "must be the name of a namespace",
            );
        } else {
            validator.require_condition(
                spec.target_namespace.is_empty(),
                "spec.targetNamespace",
                "requires a ClusterApplication",
            );
        }
        validator.validate_source(&spec.source);
        validator.validate_references(&spec);
        ValidationErrors::ensure_empty(validator.0).map(|()| spec)
    }

    /// The namespace of the release on a member cluster. `application` is the key of this spec's
    /// object.
    pub(crate) fn get_release_namespace<'a>(&'a self, application: &'a ObjectKey) -> &'a str {
        match application.namespace() {
            "" => &self.target_namespace,
            namespace => namespace,
        }
    }

    /// The keys of the applications in `dependsOn`. `application` is the key of this spec's object.
    pub(crate) fn list_dependency_keys(&self, application: &ObjectKey) -> Vec<ObjectKey> {
        let default_kind = match application.namespace() {
            "" => ApplicationKind::ClusterApplication,
            _ => ApplicationKind::Application,
        };
        let namespace = self.get_release_namespace(application);
        let build_key = |dependency: &ApplicationRef| match dependency.kind.unwrap_or(default_kind)
        {
            ApplicationKind::Application => APPLICATION.build_key(namespace, &dependency.name),
            ApplicationKind::ClusterApplication => {
                CLUSTER_APPLICATION.build_key("", &dependency.name)
            }
        };
        self.depends_on.iter().map(build_key).collect()
    }
}

impl HelmSource {
    /// Whether the repository is an OCI registry.
    pub(crate) fn is_oci(&self) -> bool {
        self.repository.starts_with("oci://")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_application(kind: &str, spec: Value) -> Value {
        let namespace = if kind == "Application" { "shop" } else { "" };
        json!({
            "apiVersion": APPLICATION.api_version,
            "kind": kind,
            "metadata": {"name": "web", "namespace": namespace},
            "spec": spec,
        })
    }

    fn build_helm_spec(repository: &str, chart: &str, version: &str) -> Value {
        json!({"source": {"helm": {"repository": repository, "chart": chart, "version": version}}})
    }

    #[test]
    fn spec_retains_null_values_and_resolves_dependencies() {
        let mut spec = build_helm_spec("oci://[::1]:5000/a/b.c/", "web", "v1.2.3-rc.1+a");
        spec["values"] = json!({"probe": null, "image": {"tag": null}});
        spec["targetNamespace"] = json!("system");
        spec["dependsOn"] = json!([{"name": "a"}, {"name": "b", "kind": "Application"}]);
        let object = build_application("ClusterApplication", spec.clone());
        let decoded = ApplicationSpec::from_object(&object).unwrap();
        assert_eq!(Value::from(decoded.values.clone()), spec["values"]);
        assert_eq!(
            decoded.list_dependency_keys(&object.to_key()),
            [
                CLUSTER_APPLICATION.build_key("", "a"),
                APPLICATION.build_key("system", "b")
            ]
        );
    }

    #[test]
    fn spec_rejects_each_invalid_field() {
        let valid_spec = build_helm_spec("https://example.com", "web", "1.0.0");
        let set_field = |field: &str, value: Value| {
            let mut spec = valid_spec.clone();
            spec[field] = value;
            spec
        };
        let invalid_repositories = [
            "file:///charts",
            "https://user:password@example.com",
            "https://example.com/allowed/../other",
            "https://example.com/allowed/%2e%2e",
            "--repo",
        ]
        .map(|url| {
            let spec = build_helm_spec(url, "web", "1.0.0");
            (spec, "spec.source.helm.repository")
        });
        let other_cases = [
            (json!({"source": {}}), "spec.source"),
            (
                json!({"source": {"bundle": {"digest": "sha256:0"}}}),
                "spec.source.bundle.digest",
            ),
            (
                build_helm_spec("https://example.com", "../web", "1.0.0"),
                "spec.source.helm.chart",
            ),
            (
                build_helm_spec("https://example.com", "web", "^1.0.0"),
                "spec.source.helm.version",
            ),
            (
                set_field("targetNamespace", json!("other")),
                "spec.targetNamespace",
            ),
            (set_field("valuesFrom", json!([{}])), "spec.valuesFrom[0]"),
            (
                set_field(
                    "valuesFrom",
                    json!([{"secretRef": {"name": "a"}, "targetPath": "a..b"}]),
                ),
                "spec.valuesFrom[0].targetPath",
            ),
            (set_field("value", json!({})), "spec.value"),
        ];
        for (spec, expected_field) in invalid_repositories.into_iter().chain(other_cases) {
            let object = build_application("Application", spec);
            let errors = ApplicationSpec::from_object(&object).unwrap_err();
            let fields: Vec<_> = errors.0.iter().map(|error| &error.field).collect();
            assert_eq!(fields, [expected_field], "{object}");
        }
    }
}
