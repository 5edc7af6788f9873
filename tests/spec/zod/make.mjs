// Writes verdicts.json: the schemas that zod gives for its common types, and which values each accepts.
//   npm install --no-save zod@4.6.7 zod-4.1@npm:zod@4.1.12 zod-to-json-schema@3.25.2 && node make.mjs
import { readFileSync, writeFileSync } from "node:fs";
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { z as z41 } from "zod-4.1";
import { zodToJsonSchema } from "zod-to-json-schema";

const both = [
  "z.string().min(2).max(5)", "z.string().regex(/^\\w+$/)", "z.string().startsWith('a.').endsWith('z')",
  "z.string().includes('@')", "z.string().email()", "z.string().url()", "z.string().uuid()",
  "z.string().ulid()", "z.string().nanoid()", "z.string().cuid2()", "z.string().base64()",
  "z.string().date()", "z.string().time()", "z.string().duration()", "z.string().datetime()",
  "z.string().datetime({ offset: true })", "z.string().datetime({ local: true })",
  "z.string().datetime({ precision: 3 })", "z.string().emoji()",
  "z.number()", "z.number().int()", "z.number().int().positive().max(15)", "z.number().gt(0).lt(1)",
  "z.number().multipleOf(0.01)", "z.boolean()", "z.null()", "z.any()", "z.literal('a')", "z.enum(['a', 'ab'])",
  "z.nativeEnum({ One: 1, Fifteen: 15 })", "z.string().nullable()", "z.number().nullish()",
  "z.string().default('a')", "z.union([z.string(), z.number()])", "z.array(z.number()).min(1).max(2)",
  "z.array(z.number().optional())",
  "z.tuple([z.number(), z.string()])", "z.tuple([z.number()]).rest(z.string())",
  "z.record(z.string(), z.number())", "z.record(z.enum(['a', 'b']), z.number())",
  "z.record(z.string().regex(/^a/), z.number())", "z.record(z.coerce.number().int(), z.number())",
  "z.object({ a: z.number(), b: z.number().optional() }).strict()",
  "z.object({ a: z.number() }).passthrough()", "z.object({ a: z.number() }).catchall(z.string())",
  "z.intersection(z.object({ a: z.number() }), z.object({ b: z.number() }))",
  "z.discriminatedUnion('kind', [z.object({ kind: z.literal('cat') }).strict(), z.object({ kind: z.literal('dog'), a: z.number() }).strict()])",
  "(() => { const tree = z.lazy(() => z.array(tree)); return tree; })()",
];
const onlyIn4 = [
  "z.iso.time({ precision: -1 })", "z.iso.datetime({ precision: -1 })", "z.iso.datetime({ local: true, offset: true })",
  "z.ipv4()", "z.ipv6()", "z.cidrv4()", "z.hostname()", "z.e164()", "z.guid()", "z.uuidv4()", "z.httpUrl()",
  "z.int32()", "z.templateLiteral([z.number(), 'px'])", "z.partialRecord(z.enum(['a', 'b']), z.number())",
  "z.record(z.number(), z.number())", "z.record(z.literal([1, 2]), z.number())", "z.xor([z.number(), z.int()])",
  "z.stringbool()", "z.json()",
];
const matching = (pattern) => both.filter((source) => pattern.test(source));
const generators = {
  "zod 3": [z3, both, (type) => zodToJsonSchema(type, { pipeStrategy: "input" })],
  "zod 4": [z4, [...both, ...onlyIn4], (type) => z4.toJSONSchema(type, { io: "input" })],
  "zod 4.1": [z41, [...matching(/time/), "z.iso.datetime({ precision: -1 })"], (type) => z41.toJSONSchema(type, { io: "input" })],
  "zod 3 for OpenAPI": [z3, matching(/null|gt|tuple/), (type) => zodToJsonSchema(type, { target: "openApi3" })],
  "zod 4 for OpenAPI": [z4, matching(/null|gt/), (type) => z4.toJSONSchema(type, { target: "openapi-3.0" })],
};

const values = JSON.parse(readFileSync(new URL("../values.json", import.meta.url)));
const lines = Object.entries(generators).flatMap(([generator, [z, sources, toSchema]]) =>
  sources.map((source) => {
    const type = z.object({ v: new Function("z", `return ${source}`)(z) });
    const verdicts = values.map((v) => (type.safeParse({ v }).success ? "1" : "0")).join("");
    return JSON.stringify({ name: `${generator}: ${source}`, schema: toSchema(type), verdicts });
  }),
);
writeFileSync(new URL("verdicts.json", import.meta.url), `[\n${lines.join(",\n")}\n]\n`);
