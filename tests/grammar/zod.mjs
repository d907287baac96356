// Writes zod.jsonl. In a folder that has this file: npm install zod@4 zod-to-json-schema && node zod.mjs > zod.jsonl
import { pathToFileURL } from "node:url";
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

function common(z) {
  const tree = z.object({ label: z.string(), children: z.array(z.lazy(() => tree)) });
  const term = z.discriminatedUnion("op", [
    z.object({ op: z.literal("number"), value: z.number() }),
    z.object({ op: z.literal("sum"), terms: z.array(z.lazy(() => term)).max(2) }),
  ]);
  const place = z.object({ city: z.string().min(1).max(20) });
  return {
    object: z.object({ name: z.string().describe("A name."), age: z.number().int().min(0), note: z.string().optional() }),
    nullable: z.number().nullable(),
    "optional items": z.array(z.string().optional()),
    enum: z.enum(["red", "green"]),
    tuple: z.tuple([z.string(), z.boolean()]),
    union: z.union([z.string(), z.number()]),
    "tagged union": z.discriminatedUnion("kind", [z.object({ kind: z.literal("a") }), z.object({ kind: z.literal("b") })]),
    "recursive tagged union": term,
    recursive: tree,
    reused: z.object({ from: place, to: place }),
    record: z.record(z.string(), z.number()),
    "record by enum": z.record(z.enum(["en", "fr"]), z.string()),
    "record by pattern": z.record(z.string().regex(/^[a-z]{2}$/), z.boolean()),
    "record by uuid": z.record(z.string().uuid(), z.boolean()),
    regex: z.string().regex(/^\d{3}-\w+$/),
    "look-ahead": z.string().regex(/^(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{4,8}$/),
    "starts and ends": z.string().startsWith("a").endsWith("z"),
    includes: z.string().includes("@"),
    email: z.string().email(),
    url: z.string().url(),
    uuid: z.string().uuid(),
    ulid: z.string().ulid(),
    nanoid: z.string().nanoid(),
    base64: z.string().base64(),
    date: z.string().date(),
    datetime: z.string().datetime(),
    duration: z.string().duration(),
  };
}

const v4 = { ...common(z), ipv4: z.ipv4(), cidr: z.cidrv4(), phone: z.e164(), hostname: z.hostname(), jwt: z.jwt() };
const v3 = { ...common(z3), set: z3.set(z3.string()), "set from an enum": z3.set(z3.enum(["a", "b", "c"])) };
export const types = Object.fromEntries([
  ...Object.entries(v4).map(([name, value]) => [`zod 4: ${name}`, z.object({ value })]),
  ...Object.entries(v3).map(([name, value]) => [`zod 3: ${name}`, z3.object({ value })]),
]);

if (import.meta.url === pathToFileURL(process.argv[1]).href) {
  for (const [name, type] of Object.entries(types)) {
    console.log(JSON.stringify({ name, schema: name.startsWith("zod 4") ? z.toJSONSchema(type) : zodToJsonSchema(type) }));
  }
}
