{{/* The permissions of docs/reference/discovery.md, for the providers and engines that a discovery.toml names. */}}

{{/* A table as JSON, with its keys folded as rackem folds them. */}}
{{- define "rackem.folded" -}}
{{- $folded := dict -}}
{{- range $key, $value := . }}{{ $_ := set $folded ($key | lower | replace "_" "" | replace "-" "") $value }}{{ end -}}
{{- toJson $folded -}}
{{- end }}

{{- define "rackem.permissions" -}}
{{- $parsed := fromToml (get .root.Values .part).discovery -}}
{{- with $parsed.Error }}{{ fail (printf "%s.discovery is not TOML: %s" $.part .) }}{{ end -}}
{{- $settings := include "rackem.folded" $parsed | fromJson -}}

{{- /* Each name that is used, with its parameters. */ -}}
{{- $used := dict -}}
{{- range concat (list $settings.provider $settings.domains) ($settings.publish | default list) | compact -}}
  {{- $_ := set $used (lower .) dict -}}
{{- end -}}
{{- range $name, $params := merge dict ($settings.providers | default dict) ($settings.engines | default dict) -}}
  {{- $_ := set $used (lower $name) (include "rackem.folded" $params | fromJson) -}}
{{- end -}}

{{- $onNodes := list -}}
{{- range list "k8s-node-labels" "crusoe" "dra" "infiniband-k8s" "k8s" "nfd" "slinky" -}}
  {{- if or (hasKey $used .) (eq (toString $settings.nodes) "kubernetes") }}{{ $onNodes = list "list" "watch" }}{{ end -}}
{{- end -}}
{{- if or (hasKey $used "k8s") (dig "slinky" "usedynamicnodes" false $used) }}{{ $onNodes = append $onNodes "patch" }}{{ end -}}

{{- /* Rules, each with its namespace. */ -}}
{{- $rules := list -}}
{{- $exec := dict "apiGroups" (list "") "resources" (list "pods/exec") "verbs" (list "get" "create") -}}
{{- $lacks := printf "%s.discovery must give `%%s` in [%%s]" .part -}}
{{- if hasKey $used "nfd" -}}
  {{- $namespace := required (printf $lacks "namespace" "engines.nfd") $used.nfd.namespace -}}
  {{- $rules = append $rules (list $namespace (dict "apiGroups" (list "nfd.k8s-sigs.io")
        "resources" (list "nodefeatures" "nodefeaturegroups") "verbs" (list "list" "create" "patch" "delete"))) -}}
{{- end -}}
{{- if hasKey $used "slinky" -}}
  {{- $namespace := required (printf $lacks "namespace" "engines.slinky") $used.slinky.namespace -}}
  {{- $rules = append $rules (list $namespace (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list" "watch"))) -}}
  {{- if ne (toString $used.slinky.configupdatemode) "none" -}}
    {{- $name := required (printf $lacks "topologyConfigmapName" "engines.slinky") $used.slinky.topologyconfigmapname -}}
    {{- $maps := dict "apiGroups" (list "") "resources" (list "configmaps") -}}
    {{- $rules = append $rules (list $namespace (merge (dict "verbs" (list "create")) $maps)) -}}
    {{- $rules = append $rules (list $namespace (merge (dict "verbs" (list "get" "patch") "resourceNames" (list $name)) $maps)) -}}
  {{- end -}}
  {{- range $used.slinky.topologies -}}
    {{- if (include "rackem.folded" . | fromJson).partition }}{{ $rules = append $rules (list $namespace $exec) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $used "infiniband-k8s" -}}
  {{- $params := get $used "infiniband-k8s" -}}
  {{- $namespace := required (printf $lacks "namespace" "providers.infiniband-k8s") $params.namespace -}}
  {{- range list $namespace (include "rackem.folded" $params.gpupods | fromJson).namespace | compact -}}
    {{- $rules = append $rules (list . (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))) -}}
    {{- $rules = append $rules (list . $exec) -}}
  {{- end -}}
{{- end -}}

{{- if $onNodes -}}
  {{- $rule := dict "apiGroups" (list "") "resources" (list "nodes") "verbs" $onNodes -}}
  {{- include "rackem.role" (dict "of" . "kind" "ClusterRole" "rules" (list $rule)) -}}
{{- end -}}
{{- $byNamespace := dict -}}
{{- range uniq $rules }}{{ $_ := set $byNamespace (first .) (append (get $byNamespace (first .) | default list) (last .)) }}{{ end -}}
{{- range $namespace, $own := $byNamespace -}}
  {{- include "rackem.role" (dict "of" $ "kind" "Role" "namespace" $namespace "rules" $own) -}}
{{- end -}}
{{- end }}

{{/* A role and its binding. They are outside the release's namespace, so their name has that in it. */}}
{{- define "rackem.role" }}
{{- $name := printf "%s:%s" .of.root.Release.Namespace (include "rackem.name" .of) }}
{{- range list .kind (print .kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}
metadata:
  name: {{ quote $name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rackem.labels" $.of | nindent 4 }}
{{- if eq . $.kind }}
rules: {{- toYaml $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rackem.name" $.of }}, namespace: {{ quote $.of.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
