class Orders < ActiveRecord::Migration[6.1]
  def change
    create_table :customers
    create_table :orders do |t|
      t.string :code, null: false
      t.text :note
    end
    add_index :orders, :note
  end
end
