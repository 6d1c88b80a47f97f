// drizzle-kit generate --dialect postgresql --schema schema.js
import { bigserial, index, pgTable, text } from "drizzle-orm/pg-core";

export const widgets = pgTable("widgets", {
  id: bigserial({ mode: "number" }).primaryKey(),
  name: text().notNull(),
}, (table) => [index("widgets_name").on(table.name)]);
