DROP INDEX "orders_note";--> statement-breakpoint
CREATE INDEX "orders_note_code" ON "orders" USING btree ("note","code");