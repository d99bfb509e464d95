//! Finds, from the text of a chart and its values, which inputs its templates can read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::manifest::is_built_in_group;

/// Whether the member serves each API that a render tested. `None` if it can read all of them.
pub(crate) type ApiTests = Option<BTreeMap<String, bool>>;

/// An upper bound of what some templates read from `.Capabilities.APIVersions` and `.Release`, and
/// of the functions that they call.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TemplateReferences {
    /// The literal arguments of `.Capabilities.APIVersions.Has`.
    tested_apis: BTreeSet<String>,
    /// The same in any syntax. One that is not in `tested_apis` sets `reads_all_apis`.
    literal_apis: BTreeSet<String>,
    /// Whether the list of APIs is used in any other way.
    pub(crate) reads_all_apis: bool,
    /// Whether `.Release.IsInstall` or `.Release.IsUpgrade` is used.
    pub(crate) reads_operation: bool,
    /// Whether [`ENCRYPTION_FUNCTION`] is used.
    pub(crate) uses_encryption: bool,
}

/// Its result differs between renders like a generated value, but depends on its arguments.
pub(crate) const ENCRYPTION_FUNCTION: &str = "encryptAES";

/// Further literals count as a use of all APIs, which bounds the size of [`ApiTests`].
const MAX_TESTED_API_COUNT: usize = 500;

impl TemplateReferences {
    /// Adds the references in `text`. Any file or value can be a template, through `tpl`.
    pub(crate) fn scan_text(&mut self, text: &[u8]) {
        static PATTERN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
            Regex::new(
                r#"(?-u)APIVersions(?:\.Has\s+"([\w./-]{1,400})")?|\.Capabilities[^.\w]|(IsInstall|IsUpgrade)|encryptAES"#,
            )
        });
        let Ok(pattern) = &*PATTERN else {
            (self.reads_all_apis, self.reads_operation) = (true, true);
            return;
        };
        let literals = iter_api_literals(str::from_utf8(text).unwrap_or_default());
        let free_count = MAX_TESTED_API_COUNT.saturating_sub(self.literal_apis.len());
        (self.literal_apis).extend(literals.take(free_count).map(|api| api.as_str().to_owned()));
        for captures in pattern.captures_iter(text) {
            match (captures.get(1), captures.get(2)) {
                (Some(api), _) if self.tested_apis.len() < MAX_TESTED_API_COUNT => {
                    let api = String::from_utf8_lossy(api.as_bytes());
                    self.tested_apis.insert(api.into_owned());
                }
                (_, Some(_)) => self.reads_operation = true,
                _ if &captures[0] == ENCRYPTION_FUNCTION.as_bytes() => self.uses_encryption = true,
                _ => self.reads_all_apis = true,
            }
        }
    }

    /// Whether a render can depend on whether the member serves `api`.
    pub(crate) fn can_read_api(&self, api: &str) -> bool {
        self.reads_all_apis || self.tested_apis.contains(api)
    }

    /// The tested group versions that helm would report although they are not in `served_apis`,
    /// since it adds every built-in one that it knows. An empty `served_apis` is unknown.
    pub(crate) fn list_unserved_built_in_apis(&self, served_apis: &[String]) -> Vec<String> {
        let is_unserved = |api: &&String| {
            api.split_once('/').is_some_and(|(group, version)| {
                !version.contains('/') && (group == "extensions" || is_built_in_group(group))
            }) && !served_apis.is_empty()
                && !served_apis.contains(api)
        };
        self.literal_apis
            .iter()
            .filter(is_unserved)
            .cloned()
            .collect()
    }

    /// The tests of a render for a member that serves `served_apis`. Those of `own_apis`, which the
    /// chart's `crds/` add, have the same result on every member.
    pub(crate) fn list_api_tests(&self, served_apis: &[String], own_apis: &[String]) -> ApiTests {
        let apis = (self.tested_apis.iter()).filter(|api| !own_apis.contains(api));
        let tests = apis.map(|api| (api.clone(), served_apis.contains(api)));
        (!self.reads_all_apis).then(|| tests.collect())
    }
}

/// The string literals that are passed or piped to `.Has` in the actions of the template `text`.
fn iter_api_literals(text: &str) -> impl Iterator<Item = regex::Match<'_>> {
    static PATTERN: LazyLock<Result<regex::Regex, regex::Error>> = LazyLock::new(|| {
        let literal = r#"["`]([a-z0-9./]{1,100})["`]"#;
        let method = r"APIVersions\.Has";
        regex::Regex::new(&format!(
            r"(\{{\{{|\}}\}})|{method}[\s(]+{literal}|{literal}[\s)]*\|[\s$.A-Za-z0-9_]*{method}"
        ))
    });
    let pattern = (PATTERN.as_ref().ok()).filter(|_| text.contains("APIVersions.Has"));
    let mut is_in_action = false;
    (pattern.into_iter())
        .flat_map(|pattern| pattern.captures_iter(text))
        .filter_map(move |captures| {
            if let Some(delimiter) = captures.get(1) {
                is_in_action = delimiter.as_str() == "{{";
            }
            (captures.get(2).or(captures.get(3))).filter(|_| is_in_action)
        })
}

/// Makes each literal test of one of `apis` in the template `text` false.
pub(crate) fn disable_api_tests(text: &str, apis: &[String]) -> String {
    let (mut result, mut offset) = (String::new(), 0);
    for literal in iter_api_literals(text) {
        if apis.iter().any(|api| api == literal.as_str()) {
            result.extend([&text[offset..literal.start()], "unserved."]);
            offset = literal.start();
        }
    }
    result + &text[offset..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan_template(text: &str) -> TemplateReferences {
        let mut references = TemplateReferences::default();
        references.scan_text(text.as_bytes());
        references
    }

    #[test]
    fn literal_tests_exclude_own_apis() {
        let references = scan_template(
            r#"{{ if and ($.Capabilities.APIVersions.Has "a.io/v1") (.Capabilities.APIVersions.Has
               "b.io/v1/B") (.Capabilities.APIVersions.Has "own.io/v1") }}
               {{ .Capabilities.KubeVersion }} allowedCapabilities: []"#,
        );
        let tests = references.list_api_tests(&["a.io/v1".into()], &["own.io/v1".into()]);
        let expected = [
            ("a.io/v1".to_owned(), true),
            ("b.io/v1/B".to_owned(), false),
        ];
        assert_eq!(tests, Some(expected.into()));
        assert!(!references.reads_operation && !references.can_read_api("c.io/v1"));
        assert!(scan_template("{{ if .Release.IsUpgrade }}").reads_operation);
    }

    #[test]
    fn only_tests_of_unserved_built_in_group_versions_are_disabled() {
        // Each `@` marks an argument that must change.
        let marked_text = r#"{{ if .Capabilities.APIVersions.Has
              "@policy/v1beta1" }}apiVersion: "policy/v1beta1"{{ end }}
            {{ .Capabilities.APIVersions.Has `@extensions/v1beta1` }}
            {{ .Capabilities.APIVersions.Has ("@batch/v1beta1") }}
            {{- "@autoscaling/v2beta2" | $.root.Capabilities.APIVersions.Has -}}
            Prose about .Capabilities.APIVersions.Has "policy/v1beta1"
            {{ .Capabilities.APIVersions.Has "policy/v1" }}
            {{ .Capabilities.APIVersions.Has "policy/v1beta1/PodSecurityPolicy" }}
            {{ .Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1beta1" }}"#;
        let text = marked_text.replace('@', "");
        let references = scan_template(&text);
        assert_eq!(references.list_unserved_built_in_apis(&[]), [""; 0]);
        let unserved = references.list_unserved_built_in_apis(&["policy/v1".into()]);
        assert_eq!(
            disable_api_tests(&text, &unserved),
            marked_text.replace('@', "unserved.")
        );
    }

    #[test]
    fn any_other_use_depends_on_all_apis() {
        for text in [
            "{{ .Capabilities.APIVersions.Has $version }}",
            r#"{{ .Capabilities.APIVersions.Has (printf "%s/v1" .group) }}"#,
            r#"{{ "a.io/v1" | .Capabilities.APIVersions.Has }}"#,
            "{{ range .Capabilities.APIVersions }}",
            "{{ toYaml .Capabilities }}",
            r#"{"rule":"{{ .Capabilities.APIVersions.Has \"a.io/v1\" }}"}"#,
        ] {
            assert_eq!(scan_template(text).list_api_tests(&[], &[]), None, "{text}");
        }
    }
}
