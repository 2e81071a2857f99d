// The first of each kind is what its editor starts with. The server adds the shipped grammars.

export const EXAMPLES = [
  {
    name: "Person",
    kind: "schema",
    prompt: "Ada Lovelace, born in London in 1815, was a mathematician and a writer. Describe her.",
    source: `{
  "type": "object",
  "properties": {
    "name": {"type": "string", "maxLength": 40},
    "born": {"type": "integer", "minimum": 1000},
    "city": {"type": "string", "maxLength": 20},
    "roles": {
      "type": "array",
      "items": {"enum": ["mathematician", "writer"]},
      "minItems": 1,
      "maxItems": 2
    }
  },
  "required": ["name", "born", "city", "roles"],
  "additionalProperties": false
}`,
  },
  {
    name: "Review",
    kind: "schema",
    prompt: "Judge this review: The soup was cold, and we waited an hour for it.",
    source: `{
  "type": "object",
  "properties": {
    "summary": {"type": "string", "maxLength": 80},
    "sentiment": {"enum": ["positive", "neutral", "negative"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 5}
  },
  "required": ["summary", "sentiment", "stars"],
  "additionalProperties": false
}`,
  },
  {
    name: "Shopping list",
    kind: "grammar",
    prompt: "What do I need for pancakes?",
    source: `# Three to five things to buy
root     ::= item{3,5}
item     ::= "- " quantity " " word (" " word){0,2} "\\n"
quantity ::= [1-9] [0-9]? | "some"
word     ::= [a-z]{2,12}
`,
  },
  {
    name: "Date",
    kind: "regex",
    prompt: "When did people first land on the Moon?",
    source: "(19|20)\\d\\d-(0[1-9]|1[0-2])-(0[1-9]|[12]\\d|3[01])",
  },
];
